"""What the server makes of a round's updates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flare_common import codec
from flare_common.algorithms.base import Aggregator, ServerRound, WeightedUpdate
from flare_common.model.entries import Entries, Indices
from flare_common.model.layout import Layout
from flare_common.settings import TrainingSettings


class Sums(NamedTuple):
    indices: Indices
    """The coordinates that some update names."""
    values: NDArray[np.float64]
    """The weighted sum at each."""
    senders: NDArray[np.float64]
    """The weight of the updates that name each."""


def sum_sparse(updates: Sequence[WeightedUpdate]) -> Sums:
    lengths = [len(update.entries) for update in updates]
    named = [
        np.arange(len(update.entries)) if update.entries.indices is None else update.entries.indices
        for update in updates
    ]
    indices, slots = np.unique(np.concatenate(named), return_inverse=True)
    weights = np.repeat([update.weight for update in updates], lengths)
    values = np.concatenate([update.entries.values for update in updates]) * weights
    values *= np.repeat([update.scale for update in updates], lengths)
    sums, senders = (np.asarray(np.bincount(slots, x), np.float64) for x in (values, weights))
    return Sums(indices, sums, senders)


def total_weight(updates: Sequence[WeightedUpdate]) -> float:
    return sum(update.weight for update in updates)


class Mean(Aggregator):
    """The exact mean of the updates."""

    def aggregate(self, updates: Sequence[WeightedUpdate], server: ServerRound) -> bytes:
        total = total_weight(updates)
        if all(update.entries.indices is not None for update in updates):
            sums = sum_sparse(updates)
            mean = Entries(sums.indices, (sums.values / total).astype(np.float32))
            return codec.encode_floats(mean, self.layout.size)
        dense = np.zeros(self.layout.size, dtype=np.float32)
        for update in updates:
            where = slice(None) if update.entries.indices is None else update.entries.indices
            dense[where] += update.entries.values * (update.scale * update.weight / total)
        return codec.encode_floats(Entries(None, dense), self.layout.size)


class MeanOfEstimates(Aggregator):
    """EF21: the mean of every device's estimate, which names ever more coordinates."""

    def __init__(self, layout: Layout, settings: TrainingSettings) -> None:
        super().__init__(layout, settings)
        self.state["estimates"] = self.estimates = np.zeros(layout.size, dtype=np.float32)

    def aggregate(self, updates: Sequence[WeightedUpdate], server: ServerRound) -> bytes:
        sums = sum_sparse(updates)
        self.estimates[sums.indices] += sums.values
        named = np.flatnonzero(self.estimates)
        mean = Entries(named, self.estimates[named] / np.float32(server.fleet))
        return codec.encode_floats(mean, self.layout.size)
