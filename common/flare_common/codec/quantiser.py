"""One quantiser for every budget: signs of a few entries at one end, every entry at the other."""

import numpy as np
from numpy.typing import NDArray

from flare_common.codec.bits import Integers
from flare_common.model.entries import Indices, Values

FIRST_LEVEL = 0.7
"""In steps. Rounding down is cheaper in bits, and error feedback sends the rest later."""
LEFT_OUT = 8
"""One in this many of the chosen entries, the smallest, falls short of the first level."""
FINEST_BITS = 12
MOST_IN_ALL = 2.0**31


class Quantiser:
    """Rounds ranked candidates to whole multiples of one step, in more detail as `effort` grows.

    Up to the number of candidates, the effort is how many of the best are chosen. Each further
    multiple of that number halves the step, which costs about a bit an entry.
    """

    def __init__(self, indices: Indices, values: Values, signs_only: bool) -> None:
        self._signs_only = signs_only
        self._ranked = np.abs(values, dtype=np.float64)
        self._ranks = indices.argsort()
        self.indices, self.values = indices[self._ranks], values[self._ranks]
        """In order of index."""
        self.magnitudes: NDArray[np.float64] = self._ranked[self._ranks]
        self.most_effort = len(indices) * (1 if signs_only else 1 + FINEST_BITS)
        self._last: tuple[int, Indices, Integers] | None = None

    def levels(self, effort: int) -> tuple[Indices, Integers]:
        """The places of the entries that do not round to zero, and the multiple at each."""
        if self._last is None or self._last[0] != effort:  # A search mostly ends on its last trial.
            self._last = effort, *self._levels(effort)
        return self._last[1:]

    def _levels(self, effort: int) -> tuple[Indices, Integers]:
        if self._signs_only:
            return (self._ranks < effort).nonzero()[0], np.ones(effort, np.int64)
        chosen = self._ranked[:effort]
        rank, halvings = len(chosen) // LEFT_OUT, effort / len(chosen) - 1
        finest = max(chosen.max() / 2**FINEST_BITS, chosen.sum() / MOST_IN_ALL)
        least = max(np.partition(chosen, rank)[rank] / 2**halvings, finest)
        places = ((self._ranks < effort) & (self.magnitudes >= least)).nonzero()[0]
        levels = ((self.magnitudes[places] / least - 1) * FIRST_LEVEL).astype(np.int64) + 1
        return places, levels // np.gcd.reduce(levels) if levels.min() > 1 else levels

    def step(self, places: Indices, levels: Integers) -> float:
        """The one that leaves the least squared error."""
        return float((self.magnitudes[places] * levels).sum() / np.square(levels).sum())
