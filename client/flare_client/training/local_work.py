"""How many of a round's steps a device takes."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from flare_common.settings import USUAL_STEPS, TrainingSettings

Batch = TypeVar("Batch")

ALWAYS_IN_TIME = 6.0
"""No deadline that the server chooses is this short."""
FULL_ROUNDS = 20
"""After this many rounds of `most_epochs`, a round's epochs fall as the total rises."""


class LocalWork:
    """Made when the round begins, since loading the data takes of its time too."""

    def __init__(
        self, settings: TrainingSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._clock, self._began = settings, clock, clock()

    def limit(self, batches: Iterable[Batch], examples: int, drawn: int = 0) -> Iterator[Batch]:
        """The first batches: those within `most_epochs` that can be done within `train_for`.

        Earlier rounds have `drawn` so many examples. Data that has been seen often is soon fitted.
        """
        settings, steps = self._settings, self._settings.steps
        if settings.most_epochs:
            full = settings.most_epochs * examples
            steps = math.ceil(full / max(1, drawn / (FULL_ROUNDS * full)) / settings.batch_size)
        last = self._clock()
        for done, batch in enumerate(islice(batches, max(steps, USUAL_STEPS)), start=1):
            yield batch
            if (allowed := settings.train_for) is None:
                continue
            if done < USUAL_STEPS:
                allowed = max(allowed, ALWAYS_IN_TIME)
            took, last = self._clock() - last, self._clock()
            if last + took > self._began + allowed:
                return
