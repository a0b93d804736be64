"""How much each device may count: by its data, and never by an absurd claim."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from flare_common.algorithms.base import Algorithm, WeightedUpdate
from flare_common.model.entries import Entries

MAX_WEIGHT = 2.0
USUAL_NORM_FALL = 0.95
USUAL_NORM_FLOOR = 0.05
"""Of its peak. Or a fleet with nothing left to learn would silence a device with new data."""
LONE_NORM_RISE = 1.2
ABSURD = 100.0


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


def norm(update: Entries) -> float:
    return math.sqrt(np.einsum("i,i", update.values, update.values, dtype=np.float64))


def weights_by_examples(examples: Sequence[float]) -> list[float]:
    """In proportion to the examples held, up to twice the median device's."""
    middle = max(1, median_low(examples))
    return [min(max(1, count) / middle, MAX_WEIGHT) for count in examples]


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
