"""What noisy sums cost in privacy, by Opacus's Rényi accountant (Mironov et al., arXiv 1908.10530).

Rényi costs add up even if each draw's settings are chosen after seeing the last (Feldman and
Zrnic, arXiv 2008.11193), as they are when devices miss rounds or settings change.
"""

import math
import warnings
from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from flare_common.privacy.opacus_parts import compute_rdp, get_privacy_spent

ORDERS = (*range(2, 64), 128, 256, 512, 1024)
RATES, RATE_STEPS = 65, 4
"""Sampling rates run down from 1, with this many to each halving."""
NOISES, NOISE_STEPS, LEAST_NOISE = 2560, 128, 0.25
"""Noise multipliers run up from the least, with this many to each doubling."""
RATE_UNIT = 2**-24
"""Of the uniform float32 that a rate is compared with."""

Cost = NDArray[np.float64]
"""The Rényi divergence at each of ORDERS."""
Draws = Mapping[int, int]
"""How many sums have been drawn with each mechanism, by its key."""


class Mechanism(NamedTuple):
    """A Gaussian on the sum over a Poisson sample. Both lie on grids, so ledgers stay short."""

    rate_step: int
    noise_step: int

    @classmethod
    def of(cls, key: int) -> Self:
        if not 0 <= key < RATES * NOISES:
            raise ValueError(f"{key} is no mechanism")
        return cls(*divmod(key, NOISES))

    @property
    def key(self) -> int:
        return self.rate_step * NOISES + self.noise_step

    @property
    def rate(self) -> float:
        return round(2 ** (-self.rate_step / RATE_STEPS) / RATE_UNIT) * RATE_UNIT

    @property
    def noise(self) -> float:
        """The standard deviation, over the most that one contribution can add."""
        return LEAST_NOISE * 2 ** (self.noise_step / NOISE_STEPS)


def rate_step_near(rate: float) -> int:
    return min(max(round(-RATE_STEPS * math.log2(rate)), 0), RATES - 1)


def cost_of(draws: Draws) -> Cost:
    return sum((count * _cost(key) for key, count in sorted(draws.items())), np.zeros(len(ORDERS)))


@cache
def _cost(key: int) -> Cost:
    mechanism = Mechanism.of(key)
    costs = compute_rdp(q=mechanism.rate, noise_multiplier=mechanism.noise, steps=1, orders=ORDERS)
    return np.asarray(np.maximum(costs, 0))


def epsilon_of(cost: Cost, delta: float) -> float:
    if not cost.any():
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # That other orders might give a lower bound.
        epsilon, _ = get_privacy_spent(orders=ORDERS, rdp=cost, delta=delta)
    return max(float(epsilon), 0.0)


def least_noise(
    rate_step: int, draws: float, spent: Cost, epsilon: float, delta: float
) -> Mechanism | None:
    """The mechanism at this rate with which so many more draws stay within ε, if there is one."""

    def fits(noise_step: int) -> bool:
        cost = _cost(Mechanism(rate_step, noise_step).key)
        return epsilon_of(spent + draws * cost, delta) <= epsilon

    found = bisect_left(range(NOISES), True, key=fits)
    return Mechanism(rate_step, found) if found < NOISES else None


def rounded_up(epsilon: float) -> float:
    return math.ceil(epsilon * 1e4) / 1e4
