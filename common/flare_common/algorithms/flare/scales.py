"""How both halves of `flare` adapt to a model of unusual size or scale."""

import math

from torch import Tensor

from flare_common import codec

SAMPLES = 2048


def sample(values: Tensor) -> Tensor:
    return values[:: len(values) // SAMPLES | 1]


def weight_scale(g: Tensor) -> float:
    """1 for any usual network, and more where the weights are large, as a regression's may be."""
    return max(1.0, float(sample(g).square().mean().sqrt()))


def entries_worth_sending(size: int, budget: int, multiple: int = 1) -> int:
    """One magnitude fits badly when it is shared by much of the model, whatever the budget."""
    useful = max(size * 0.03, min(size / 4, 256))
    return min(codec.signs_capacity(size, budget), math.ceil(multiple * useful))
