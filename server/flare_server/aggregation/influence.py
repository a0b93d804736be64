"""How much each device may count: by its data, and never by an absurd claim."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from flare_common.algorithms.base import Algorithm, WeightedUpdate
from flare_common.model.entries import Entries, Values

MAX_WEIGHT = 2.0
USUAL_NORM_FALL = 0.95
USUAL_NORM_FLOOR = 0.05
"""Of its peak. Or a fleet with nothing left to learn would silence a device with new data."""
LONE_NORM_RISE = 1.2
ABSURD = 100.0
_BUFFER = 8192
"""Values that numpy converts at once. Within so many, rows add up as each would alone."""


@dataclass(slots=True)
class Contribution:
    """An update that waits for its round to close."""

    round: int
    """The one that it was trained for."""
    payload: bytes
    examples: float
    loss: float
    start_loss: float
    """Of the global model, before the device's first step."""
    data_scale: float
    """The logarithm of its data's mean magnitude, or NaN."""
    metrics: dict[str, float] | None = None
    entries: Entries | None = None
    """None until it is decoded."""
    norm: float = 0.0


def weigh(
    contributions: Sequence[Contribution],
    discounts: Sequence[float],
    algorithm: Algorithm,
    usual: float,
    peak: float,
) -> tuple[list[WeightedUpdate], float]:
    """Returns the updates as they count, and the fleet's usual norm from now on."""
    usual = usual_norm([sent.norm for sent in contributions], usual, peak)
    weights, limit = [1.0] * len(contributions), algorithm.norm_limit * usual
    if algorithm.weighs_by_examples:
        weights = weights_by_examples([sent.examples for sent in contributions])
    return [
        WeightedUpdate(sent.entries, weight * discount, scale_within(sent.norm, limit))
        for sent, weight, discount in zip(contributions, weights, discounts, strict=True)
        if sent.entries is not None
    ], usual


def norms(updates: Sequence[Values]) -> list[float]:
    """Short ones of the same length are measured together."""
    by_length, squares = defaultdict(list), np.empty(len(updates))
    for place, values in enumerate(updates):
        by_length[len(values)].append(place)
    for length, places in by_length.items():
        step = max(1, _BUFFER // max(1, length))
        for some in (places[start : start + step] for start in range(0, len(places), step)):
            rows = np.array([updates[place] for place in some])
            squares[some] = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    found: list[float] = np.sqrt(squares).tolist()
    return found


def weights_by_examples(examples: Sequence[float]) -> list[float]:
    """In proportion to the examples held, up to twice the median device's."""
    shares = np.fmax(1.0, examples) / max(1, median_low(examples))
    weights: list[float] = np.minimum(shares, MAX_WEIGHT).tolist()
    return weights


def usual_norm(norms: Sequence[float], before: float, peak: float) -> float:
    """The round's median. It falls slowly, and a device that is alone can only nudge it."""
    moving = [value for value in norms if value]
    now = median_low(moving) if moving else before
    if len(moving) == 1 and before:
        now = min(now, before * LONE_NORM_RISE)
    return max(now, before * USUAL_NORM_FALL, peak * USUAL_NORM_FLOOR)


def scale_within(norm: float, limit: float) -> float:
    """Scales an update down to the limit, and one that is absurdly far past it towards nothing."""
    return 1.0 if norm <= limit else limit / norm * min(1.0, ABSURD * limit / norm)
