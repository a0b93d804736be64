"""When a device makes the check before round 1."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from flare_client.training.data import SiteData
from flare_common.errors import UnfitError
from flare_common.learning.preflight import preflight
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.storage.files import replacing
from flare_common.task import Task


class CheckOnce:
    """The first time that there is data. Simulated devices share one of these."""

    def __init__(self, note: Path | None = None, run: bytes = b"") -> None:
        """Where each message gets a process of its own, `note` keeps the outcome for `run`."""
        self._note, self._run = note, run.hex()
        self._checked: Task | None = None

    def __call__(self, task: Task, site: Site, settings: TrainingSettings, data: SiteData) -> Task:
        """Returns the task to go on with."""
        subject = f"{self._run} {task.digest}"
        if self._note and not self._checked:
            with suppress(FileNotFoundError, ValueError, KeyError):
                a_copy = json.loads(self._note.read_bytes())[subject]
                self._checked = replace(task, scores_a_copy=a_copy)
        if self._checked:
            return self._checked
        try:
            with data.train.reading() as examples:
                scored, key = task.validation_data is not None, data.key(0)
                self._checked = preflight(task, site, settings, examples, scores=scored, key=key)
        except UnfitError:
            raise
        except Exception:  # There is no data yet, or a fault in it that the round will report.
            return task
        if self._note:
            with replacing(self._note) as draft:
                draft.write_text(json.dumps({subject: self._checked.scores_a_copy}))
        return self._checked
