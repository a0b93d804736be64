"""A device's data, which grows and changes while it trains."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flare_client.training.learner import SittingOut
from flare_common.learning.batches import count_examples

SOONEST_RELOAD = 10.0
LATEST_RELOAD = 600.0
RELOAD_SHARE = 0.01
"""Between those two bounds, reloading takes this share of the device's time."""


class FreshData:
    def __init__(
        self, load: Callable[[], Any], clock: Callable[[], float] = time.monotonic, sharers: int = 1
    ):
        """`sharers` devices take turns in this process, so each reloads that much less often."""
        self._sharers = sharers
        self._load = load
        self._clock = clock
        self._data: Any = None
        self._stale_at = 0.0

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """Yield the data set. If it is empty or fails, it is loaded anew the next time."""
        try:
            if self._data is None or self._clock() >= self._stale_at:
                self._data = None  # Two copies may not fit in memory.
                began = self._clock()
                self._data = self._load()
                wait = (self._clock() - began) / RELOAD_SHARE
                self._stale_at = began + self._sharers * min(
                    max(wait, SOONEST_RELOAD), LATEST_RELOAD
                )
            if not count_examples(self._data):
                raise SittingOut("it has no examples yet")
            yield self._data
        except Exception:
            self._data = None
            raise
