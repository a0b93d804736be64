"""Spreading a large paced fleet over the interval, so that it does not come back as one crowd."""

import heapq
import math
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

from flare_common.protocol.link import TIMING
from flare_server.storage.roster import DeviceRecord

RETURNS_A_SECOND = 100
LONGEST_SHARE = 0.5
"""Of the interval. The rest is for the last to answer."""
_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples fall evenly between 0 and 1, however many are taken."""

Held = TypeVar("Held")


class Spread(Generic[Held]):
    """Each device rests a little longer than the fleet, and is asked when its own rest ends."""

    def __init__(self) -> None:
        self.last_due = 0.0
        """Of all that have been held."""
        self._seconds = 0.0
        self._held: list[tuple[float, int, Held]] = []
        self._order = count()

    @property
    def next_due(self) -> float:
        return self._held[0][0] if self._held else math.inf

    def fit(self, devices: int, interval: float) -> None:
        rests = interval >= 2 * TIMING.lead  # Through a shorter one, no device hangs up.
        self._seconds = min(devices / RETURNS_A_SECOND, LONGEST_SHARE * interval) if rests else 0

    def delay_of(self, device: DeviceRecord) -> int:
        return int(device.id * _GOLDEN % 1 * self._seconds)

    def hold(self, held: Held, until: float) -> None:
        heapq.heappush(self._held, (until, next(self._order), held))
        self.last_due = max(self.last_due, until)

    def due(self, now: float) -> Iterator[Held]:
        while self.next_due <= now:
            yield heapq.heappop(self._held)[-1]
