"""A device's data, which grows and changes while it trains, and the batches drawn from it."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from flare_client.training.learner import SittingOut
from flare_common.learning.batches import count_examples, load_data
from flare_common.learning.randomness import SECRET_BITS, fresh_secret
from flare_common.site import Site
from flare_common.storage.files import replacing
from flare_common.task import Task

SOONEST_RELOAD = 10.0
LATEST_RELOAD = 600.0
RELOAD_SHARE = 0.01
"""Between those two bounds, reloading takes this share of the device's time."""


class NoExamples(SittingOut):
    """A data set is empty."""


class Turn(NamedTuple):
    """A simulated device's place among those that take turns on one machine."""

    place: int
    devices: int


class SiteData:
    """One device's examples, and the keys that its random draws follow from."""

    def __init__(self, task: Task, site: Site, seed: int, turn: Turn | None = None) -> None:
        self._site, self._seed = site, seed
        # Simulated devices with a data folder each all have the index 0, and must not draw alike.
        self._place, sharers = turn or (site.index, 1)
        lasting = seed if site.trial else lasting_secret(site.state.parent / "secret")

        def fresh(load: Callable[[Site], Any]) -> FreshData:
            return FreshData(lambda: load_data(load, site, lasting), sharers=sharers)

        self.train = fresh(task.train_data)
        self.validation = fresh(task.validation_data or (lambda site: []))

    def key(self, round: int) -> tuple[int, ...]:
        """A real device never draws the same twice: repeated noise could be subtracted away."""
        if self._site.trial:
            return self._seed, self._place, round
        return (fresh_secret(),)


def lasting_secret(path: Path) -> int:
    """For draws that must be the same after a restart, such as the split of the data."""
    if not path.is_file() or path.stat().st_size != SECRET_BITS // 8:
        with replacing(path, 0o600) as draft:
            draft.write_bytes(secrets.token_bytes(SECRET_BITS // 8))
    return 1 << SECRET_BITS | int.from_bytes(path.read_bytes())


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
                raise NoExamples("it has no examples yet")
            yield self._data
        except Exception:
            self._data = None
            raise


class Cursor:
    """Draws batches: at random from a data set, or in order from a stream, round after round."""

    def __init__(self, position: int = 0) -> None:
        self.position = position
        """How much of a stream's pass has been read."""
        self._stream: Iterator[Any] | None = None

    def draw(
        self, data: Any, batch_size: int, count: int, key: tuple[int, ...]
    ) -> Iterator[tuple[Any, list[int]]]:
        """Each batch, as a source of examples and indices into that."""
        if not isinstance(data, IterableDataset):
            yield from ((data, rows) for rows in draw_batches(len(data), batch_size, count, key))
            return
        size = min(batch_size, count_examples(data))
        for _ in range(count):
            examples = [self._next(data) for _ in range(size)]
            yield examples, _trainable([*range(size)], batch_size)

    def _next(self, data: Any) -> Any:
        if self._stream is None:  # After a restart, go on where the last process stopped.
            self._stream = islice(data, self.position % len(data), None)
        if not (found := [*islice(self._stream, 1)]):
            self._stream, self.position = iter(data), 0
            if not (found := [*islice(self._stream, 1)]):
                raise SittingOut("its stream has no examples")
        self.position += 1
        return found[0]


def draw_batches(
    examples: int, batch_size: int, count: int, key: tuple[int, ...]
) -> Iterator[list[int]]:
    """Full batches that repeat no example until the data runs out."""
    generator = np.random.default_rng(key)
    size = min(batch_size, examples)
    while count:
        batches = min(count, examples // size)
        count -= batches
        for batch in generator.choice(examples, (batches, size), replace=False).tolist():
            yield _trainable(batch, batch_size)


def _trainable(batch: list[int], batch_size: int) -> list[int]:
    """BatchNorm cannot train on one example, and the mean loss of two copies is the same."""
    return batch * 2 if len(batch) == 1 < batch_size else batch
