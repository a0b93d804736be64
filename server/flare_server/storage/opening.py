"""Beginning a run in its folder, or resuming the one that is there."""

import json
import logging
import secrets
from pathlib import Path
from typing import Any

from flare_common.errors import FlareError
from flare_common.model.weights import Weights
from flare_common.protocol.brief import layout_in
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import FIXED_FOR_A_RUN, Settings
from flare_common.task import Task
from flare_server.aggregation.global_model import GlobalModel
from flare_server.storage import metrics_file
from flare_server.storage.journal import Journal, journal_path
from flare_server.storage.kept_models import KeptModels

log = logging.getLogger(__name__)


def checked_settings(folder: Path, journal: Journal, task: Task, settings: Settings) -> Settings:
    """Refuse what does not fit the folder's past, before any time goes into the model."""
    done, facts, lines = journal.last_round(), journal.facts(), folder / metrics_file.NAME
    if not done:
        if (lines.is_file() and lines.stat().st_size) or any(KeptModels(folder).rounds()):
            raise FlareError(
                f"{folder} holds results but not their journal. Give the run a new folder."
            )
        return settings
    # Leaving --init out is no change: it has done its work.
    init = settings.init or facts["settings"]["init"]
    settings = settings.model_copy(update={"init": init and Path(init)})
    was, now = facts["settings"], settings.model_dump(mode="json")
    pairs = {key: (was[key], now[key]) for key in FIXED_FOR_A_RUN}
    pairs["the task"] = (facts["task"], task.name)
    pairs["the task's version"] = (facts["task_version"], task.version)
    for name, (before, after) in pairs.items():
        if before != after:
            raise FlareError(
                f"{name} cannot change in mid-run, from {before!r} to {after!r}. "
                "Change it back, or give the run a new folder."
            )
    if settings.rounds is not None and settings.rounds < done:
        raise FlareError(
            f"rounds cannot be {settings.rounds}: this run has done {done}. "
            "Give a larger number or a new folder."
        )
    return settings


def begin(
    folder: Path, journal: Journal, task: Task, weights: Weights, settings: Settings
) -> GlobalModel:
    model = GlobalModel(journal_path(folder).parent, weights, settings)
    model.save_origin()
    facts = {
        "fixed": settings.model_dump(mode="json", include={*FIXED_FOR_A_RUN}),
        "task": task.name,
        "task_version": task.version,
        "origin": model.replica.digests.tobytes().hex(),
        "trained_weights": weights.layout.size,
        "forgotten": 0,
    }
    # Before its first round a run may become another, but a mere restart leaves it the same.
    if not facts.items() <= journal.facts().items():
        with journal.transaction():
            journal.put_facts(facts | {"run": secrets.token_hex(8)})
    return model


def resume(
    folder: Path, journal: Journal, weights: Weights, settings: Settings
) -> tuple[GlobalModel, dict[str, Any]]:
    """Returns the model after the journal's last round, and the settings that have changed."""
    facts = journal.facts()
    began_with = layout_in(wire.Brief.FromString(bytes.fromhex(facts["layout"])))
    if difference := weights.layout.difference(began_with, "the run's"):
        raise FlareError(f"The task's model has changed: {difference}. Start a new run.")
    before = Settings.model_validate(facts["settings"])
    # The journal's rounds replay under the settings that they ran with.
    model = GlobalModel(journal_path(folder).parent, weights, before)
    model.restore(journal)
    log.info("Resuming after round %d.", model.replica.round)
    was, now = before.model_dump(mode="json"), settings.model_dump(mode="json")
    changes = {key: now[key] for key in now if now[key] != was[key]}
    if changes:
        log.info("Changed settings: %s", json.dumps(changes))
        model.snapshot()
        model.aggregator.settings = settings
    return model, changes
