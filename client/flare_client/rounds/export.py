"""`--export`: the current model, in a file for the device's other programs."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from flare_client.rounds.run_state import RunState

EXPORT_EVERY = 10.0
EXPORT_SHARE = 0.02
"""Exports are spaced so that they take at most this share of the time."""


class Exporter:
    """Rewrites the file as often as that stays cheap."""

    def __init__(self, path: Path | None, clock: Callable[[], float]) -> None:
        self._path = path
        self._clock = clock
        self._next_at = -math.inf
        self._written: tuple[dict[str, object], int] | None = None

    def hurry(self) -> None:
        self._next_at = -math.inf

    def update(self, run: RunState) -> None:
        """Write the model if that is due, and it is whole and has its buffers."""
        began = self._clock()
        if self._path is None or not run.whole or began < self._next_at:
            return
        metadata = _metadata(run)
        version = metadata, run.replica.digest  # A round that was taken back comes again.
        if version == self._written or (run.layout.travelling and run.buffers is None):
            return
        self._next_at = began + EXPORT_EVERY
        run.load_model()
        run.learner.weights.export(self._path, metadata)
        self._written = version
        self._next_at = began + max(EXPORT_EVERY, (self._clock() - began) / EXPORT_SHARE)


def _metadata(run: RunState) -> dict[str, object]:
    settings = run.settings
    metadata: dict[str, object] = {"round": run.replica.round, "run": run.brief.run.hex()}
    # Noise that the server adds never reaches personal tensors.
    if settings.protects_examples or (settings.epsilon and not run.learner.weights.personal):
        # A device is not told what the others have spent, so it can name only the limit.
        terms = {"limit": settings.epsilon, "delta": settings.delta, "unit": settings.privacy_unit}
        metadata["privacy"] = json.dumps(terms)
    return metadata
