"""What a run's rounds cost one device, and how often it can afford one."""

import math
from collections.abc import Sequence
from statistics import median_high, median_low
from typing import NamedTuple

from flare_common.protocol import carrier

SHORTEST_PACE = 120.0
"""A plan that allows more goes into fuller rounds."""
DEARER = 1.25
"""The fleet waits for a device that needs this many times the usual one's time, on a dear path."""
FAIR_ROUNDS_APART, FAIR_SLOWING, OVERLOOKED_SHARE = 3, 2.0, 0.1
"""It slows by up to this much more, so that all but a few devices afford one round in so many."""
MOST_ROUNDS_APART = 16
TOLERANCE = 0.05


class RoundCost(NamedTuple):
    """A round's payload, and its share of the evaluations' carrier bytes."""

    up: int
    down: int
    evaluation: float = 0

    def total(self, overhead: float) -> float:
        least = self.up + self.down + carrier.HELD
        messages = carrier.message(self.up) + carrier.message(self.down)
        return max(least, messages + overhead) + self.evaluation


class Means(NamedTuple):
    """What one device may move in a day, and what its path adds to a round."""

    daily: float
    overhead: float

    def seconds_for(self, cost: RoundCost, rounds_apart: int = 1) -> float:
        """The quickest pace at which it can afford one round in so many."""
        delta = carrier.carried(cost.down)
        return (
            carrier.DAY * (delta + (cost.total(self.overhead) - delta) / rounds_apart) / self.daily
        )

    def rounds_apart(self, cost: RoundCost, every: float) -> int:
        """It can afford one round in so many. Those that it sits out still cost their deltas."""
        delta = carrier.carried(cost.down)
        if (room := self.daily * every / carrier.DAY - delta) <= 0:
            return MOST_ROUNDS_APART
        rounds = math.ceil((cost.total(self.overhead) - delta) / room - TOLERANCE)
        return min(max(rounds, 1), MOST_ROUNDS_APART)


def joining(first_download: int) -> int:
    return carrier.JOIN + carrier.carried(first_download)


def pace_for(fleet: Sequence[Means], cost: RoundCost) -> float:
    """The quickest that all can afford, but for any that are far worse off than the rest."""
    needs = [means.seconds_for(cost) for means in fleet]
    usual = Means(median_high(means.daily for means in fleet), carrier.dearest_overhead(math.inf))
    most = DEARER * max(median_low(needs), usual.seconds_for(cost))
    sparing = (means.seconds_for(cost, FAIR_ROUNDS_APART) for means in fleet)
    helped = sorted(need for need in sparing if need <= FAIR_SLOWING * most)
    fair = helped[-1 - int(OVERLOOKED_SHARE * len(helped))]
    return float(math.ceil(max(SHORTEST_PACE, fair, *(need for need in needs if need <= most))))
