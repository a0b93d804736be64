"""What a device asks of whatever trains its model, and the data that it trains on."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from flare_common.algorithms.base import Guide
from flare_common.learning.batches import count_examples
from flare_common.learning.evaluation import Totals
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings

SOONEST_RELOAD = 10.0
LATEST_RELOAD = 600.0
RELOAD_SHARE = 0.01
"""Between those two bounds, reloading takes this share of the device's time."""


class SittingOut(Exception):
    """The device takes no part this time, which is no error. The text says why."""


class DivergedError(Exception):
    """The loss or the weights stopped being finite."""


class Trained(NamedTuple):
    """The steps' mean loss, how many examples the device has, and a Flower app's own metrics."""

    loss: float
    examples: int
    metrics: dict[str, float]


class Learner(Protocol):
    """Each method starts from the model as `weights` holds it."""

    weights: Weights

    def train(self, round: int, settings: TrainingSettings, guides: Sequence[Guide]) -> Trained: ...

    def calibrate(self, round: int, settings: TrainingSettings) -> dict[str, Tensor]:
        """The buffers that this device's data changes."""

    def validate(self, round: int, settings: TrainingSettings) -> Totals: ...


class FreshData:
    """A data set that is loaded again now and then."""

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
                wait = min(max(wait, SOONEST_RELOAD), LATEST_RELOAD)
                self._stale_at = began + self._sharers * wait
            if not count_examples(self._data):
                raise SittingOut("it has no examples yet")
            yield self._data
        except Exception:
            self._data = None
            raise
