"""Simulated runs that are compared with each other: running them, and reading their curves."""

import hashlib
import json
import logging
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from flare_common.errors import TransientError
from flare_common.settings import Settings
from flare_common.task import Task
from flare_lab.simulation import simulate
from flare_server.progress import Progress
from flare_server.rounds.divergence import DivergedRunError
from flare_server.storage.journal import Journal, journal_path
from flare_server.storage.metrics_file import MetricsFile

log = logging.getLogger(__name__)

DIVERGED = "diverged.txt"


@dataclass(frozen=True)
class Trial:
    """One run of an experiment."""

    case: str
    task: Task
    devices: int
    settings: Settings
    presence: float = 1.0

    @property
    def algorithm(self) -> str:
        return self.settings.algorithm

    @property
    def description(self) -> dict[str, Any]:
        return {
            "task": self.task.name,
            "devices": self.devices,
            "presence": self.presence,
            "settings": self.settings.model_dump(mode="json", exclude_unset=True),
        }

    @property
    def folder(self) -> Path:
        """Other settings give another folder, so that no curve mixes two. More rounds do not."""
        key = self.description
        key["settings"] |= {"rounds": None, "eval_every": None}
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return Path("runs", self.case, f"{self.algorithm}-seed{self.settings.seed}-{digest[:8]}")


class Evaluated(NamedTuple):
    """An evaluated round. The bytes are payload for one device, summed over the rounds so far."""

    round: int
    accuracy: float
    loss: float | None
    up_bytes: float
    down_bytes: float


@dataclass(frozen=True)
class Outcome:
    """How a trial went."""

    trial: Trial
    points: list[Evaluated]
    diverged: bool = False
    residual_norm: float | None = None
    """The mean of the devices' last reports. A large model's are measured every tenth round."""

    @property
    def finished(self) -> bool:
        reached = self.points[-1].round if self.points else 0
        return self.diverged or reached == self.trial.settings.rounds


def run_trials(
    trials: Sequence[Trial], folder: Path, data: Path | None, stop: threading.Event
) -> list[Outcome]:
    """Run each trial from wherever it stands in `folder`."""
    for number, trial in enumerate(trials, start=1):
        done = read_outcome(trial, folder).finished
        name = f"{trial.case}, {trial.algorithm}, seed {trial.settings.seed}"
        log.info("Run %d of %d: %s%s", number, len(trials), name, " (done)" if done else "")
        if not done and not _run(trial, folder / trial.folder, data, stop):
            raise TransientError("Stopped. The same command resumes.")
    return [read_outcome(trial, folder) for trial in trials]


def _run(trial: Trial, folder: Path, data: Path | None, stop: threading.Event) -> bool:
    try:
        return simulate(
            trial.task,
            folder,
            trial.settings,
            trial.devices,
            data,
            presence=trial.presence,
            stop=stop,
            on_round=Progress(trial.settings.rounds),
        )
    except DivergedRunError as error:
        log.info("This run diverged, which is a result too.")
        (folder / DIVERGED).write_text(f"{error}\n", encoding="utf-8")
        return True


def read_outcome(trial: Trial, folder: Path) -> Outcome:
    run, last = folder / trial.folder, trial.settings.rounds
    lines = MetricsFile(run).records()
    points, up, down = [], 0, 0
    for record in lines[:last]:
        up, down = up + record["up_bytes"], down + record["down_bytes"]
        if (scores := record.get("metrics", {})).get("accuracy") is not None:
            traffic = up / trial.devices, down / trial.devices
            points.append(
                Evaluated(record["round"], scores["accuracy"], scores.get("loss"), *traffic)
            )
    if len(lines) != last:
        return Outcome(trial, points, (run / DIVERGED).exists() and len(lines) < (last or 0))
    with closing(Journal(journal_path(run), read_only=True)) as journal:
        return Outcome(trial, points, False, fmean(d.residual_norm for d in journal.devices()))
