"""Keeping a file up to date with the model, for the device's own programs."""

import math
from collections.abc import Callable
from pathlib import Path

from flare_client.rounds.run_state import Participation

EXPORT_EVERY = 10.0
EXPORT_SHARE = 0.02
"""Exports are spaced so that they take at most this share of the time."""


class Exporter:
    def __init__(self, path: Path | None, clock: Callable[[], float]) -> None:
        self._path = path
        self._clock = clock
        self._next_at = -math.inf
        self._written: tuple[bytes, int] | None = None

    def hurry(self) -> None:
        self._next_at = -math.inf

    def update(self, run: Participation | None) -> None:
        """Write the model if that is due, and it is whole and has its buffers."""
        began = self._clock()
        if self._path is None or run is None or not run.whole or began < self._next_at:
            return
        version = (run.brief.run, run.replica.round)
        if version == self._written or (run.layout.travelling and run.buffers is None):
            return
        self._next_at = began + EXPORT_EVERY
        run.load_model()
        run.learner.weights.export(self._path, {"round": version[1], "run": version[0].hex()})
        self._written = version
        self._next_at = began + max(EXPORT_EVERY, (self._clock() - began) / EXPORT_SHARE)
