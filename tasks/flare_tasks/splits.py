"""Sharing one labelled data set among devices.

Each device works out the same split by itself. NumPy's `RandomState` draws alike in every version,
which its newer generators do not promise.
"""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from flare_common import Site
from flare_common.errors import FlareError
from flare_tasks.options import ANY_CASE, Options

Rows = NDArray[np.int64]


class LabelledOptions(Options):
    """How a labelled data set is split among devices."""

    split: Annotated[Literal["even", "shards", "dirichlet"], ANY_CASE] = "even"
    shards: int = Field(2, ge=1, le=1000)
    alpha: float = Field(0.5, ge=0.001)


def share(labels: Rows, site: Site, options: LabelledOptions) -> Rows:
    """The rows that belong to this device. Every row has one owner, and every device a row."""
    parts = site.count * (options.shards if options.split == "shards" else 1)
    if len(labels) < parts:
        raise FlareError(
            f"{len(labels):,} training examples cannot be split into {parts:,} parts. "
            "Use fewer devices, or more data with --set task.examples=N."
        )
    random = np.random.RandomState(options.split_seed)
    if options.split == "shards":
        owners = _by_shards(labels, site.count, options.shards, random)
    elif options.split == "dirichlet":
        owners = _by_dirichlet(labels, site.count, options.alpha, random)
    else:
        owners = random.permutation(len(labels)) % site.count
    return np.flatnonzero(owners == site.index)


def _by_shards(labels: Rows, devices: int, each: int, random: np.random.RandomState) -> Rows:
    """Sort by label, cut into equal shards and deal them (McMahan et al., arXiv 1602.05629)."""
    shards = devices * each
    ranks = np.argsort(np.argsort(labels, kind="stable"))
    return (random.permutation(shards) // each)[ranks * shards // len(labels)]


def _by_dirichlet(labels: Rows, devices: int, alpha: float, random: np.random.RandomState) -> Rows:
    """Share each label among the devices in proportions drawn from Dirichlet(alpha)."""
    owners = np.empty(len(labels), dtype=np.int64)
    order = random.permutation(len(labels))
    # One row each comes first, because a small alpha leaves some devices nothing.
    owners[order[:devices]] = np.arange(devices)
    rest = order[devices:]
    for label in np.unique(labels):
        rows = rest[labels[rest] == label]
        # Gamma(alpha) is Gamma(alpha + 1) · U^(1/alpha), whose logarithm cannot underflow.
        logs = np.log(random.gamma(alpha + 1, size=devices)) + np.log(random.rand(devices)) / alpha
        ends = np.cumsum(np.exp(logs - logs.max()))
        owners[rows] = np.searchsorted(ends / ends[-1], (np.arange(len(rows)) + 0.5) / len(rows))
    return owners
