"""Beginning a run in its folder, or resuming the one that is there."""

import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from flare_common.algorithms import find_algorithm
from flare_common.console.config import combine
from flare_common.errors import FlareError
from flare_common.model.layout import Layout
from flare_common.model.rounding import Grids, choose_grids
from flare_common.model.weights import Weights
from flare_common.protocol.brief import grids_in, layout_in, read_digests, write_brief
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import FIXED_FOR_A_RUN, Settings
from flare_common.site import Site
from flare_common.storage.files import owning, sweep
from flare_common.storage.mounts import require_data
from flare_common.task import Task
from flare_server.aggregation.global_model import GlobalModel
from flare_server.planning.choice import Choice, Needs, choose
from flare_server.storage.base_model import Base
from flare_server.storage.checkpoints import Checkpoints
from flare_server.storage.facts import Facts
from flare_server.storage.first_model import bytes_to_download, first_weights, put_on_grids, redraw
from flare_server.storage.journal import Journal, journal_path
from flare_server.storage.kept_models import KeptModels
from flare_server.storage.metrics_file import MetricsFile
from flare_server.storage.privacy import check_limit, fit_for_privacy
from flare_server.storage.ranking import criteria_of
from flare_server.storage.roster import Roster
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

MAX_PAYLOAD = 900_000_000
"""SQLite holds no longer value."""


@contextmanager
def open_run(
    folder: Path,
    task: Task,
    settings: Settings,
    data: Path | None = None,
    *,
    durable: bool = True,
    wait: float = 0,
    paced: bool = True,
) -> Iterator[Run]:
    """Begin a run in `folder`, or resume the one there. Waits up to `wait` s for its lock.

    Unless `paced`, its rounds follow each other at once, and only report when they would be.
    """
    algorithm, state = find_algorithm(settings.algorithm), journal_path(folder).parent
    require_data(data)
    with owning(state, wait), closing(Journal(journal_path(folder), durable=durable)) as journal:
        done, facts = journal.last_round(), journal.facts
        kept = KeptModels(folder, criteria := criteria_of(task, settings.best))
        lines = MetricsFile(folder).path
        if done:  # Refused before any time goes into the model.
            settings = _fitting_the_past(facts, done, task, settings)
            check_limit(settings, facts, journal.last_record())
        elif not facts.run and ((lines.is_file() and lines.stat().st_size) or any(kept.rounds())):
            raise FlareError(
                f"{folder} holds results but not their journal. Give the run a new folder."
            )
        site = Site(data, state=state / "task", options=settings.task, processor=settings.processor)
        site.state.mkdir(exist_ok=True)
        sweep(kept.path(0).parent)
        weights, grids = _first_model(task, site, settings, kept.base, resumed=bool(done))
        layout = weights.layout
        if not done:
            facts.schedule.first_download = _first_download(task, site, weights, grids, settings)
        elif Settings.model_validate(facts.settings).plan != settings.plan:
            facts.schedule.first_download = 0
        settings = fit_for_privacy(task, weights, settings, facts, done)
        validates = task.validation_data is not None and settings.epsilon is None
        needs = Needs(facts.schedule.first_download, validates)
        choice = choose(settings, layout, needs, timed=paced)
        settings = choice.settings
        if algorithm.compressor(layout, settings).limit > MAX_PAYLOAD:
            raise FlareError("An update could exceed the limit of 900 MB. Send fewer entries.")
        # The journal's rounds replay under the settings that they ran with.
        model = GlobalModel(weights, Settings.model_validate(facts.settings) if done else settings)
        checkpoints = Checkpoints(state, model)
        checkpoints.irreplaceable = settings.init is not None
        if done:
            init = settings.init if settings.init and settings.init.exists() else None
            with journal.explaining():
                grids = _stored_grids(facts, layout)
            kept.base.restore(facts.base, state / "origin.safetensors")
            checkpoints.restore(
                journal, lambda: put_on_grids(first_weights(task, site, settings.seed, init), grids)
            )
            kept.set_aside_strays(journal)
            _resume(facts, checkpoints, kept, model, settings)
        else:
            checkpoints.begin()
            _begin(facts, model, task, settings)
            kept.set_aside_strays(journal, spared=settings.init)
        facts.base, facts.ranked_by = kept.base.fingerprint, criteria
        facts.task_source, facts.data = task.source, str(data.resolve()) if data else ""
        with journal.explaining():
            run_id, origin = bytes.fromhex(facts.run), bytes.fromhex(facts.origin)
            digests = read_digests(origin, layout)
        brief = write_brief(run_id, task, settings, layout, digests, grids)
        if done and facts.task_digest not in ("", task.digest):
            log.warning("The task's file has changed since round %d.", done)
            facts.changed = facts.changed | {"task_file": task.digest}
        facts.task_digest = task.digest
        _schedule(facts, choice, paced, begun=bool(done))
        facts.settings, facts.state = settings.model_dump(mode="json"), "waiting"
        shape = wire.Brief(tensors=brief.tensors, layers=brief.layers, grids=brief.grids)
        facts.layout = shape.SerializeToString(deterministic=True).hex()
        devices, record = Roster(journal.devices(), done), journal.last_record()
        stores = journal, checkpoints, kept, devices
        run = Run(folder, task, site, settings, brief, grids, model, *stores, record, choice, paced)
        run.save()
        if not done:
            run.keep_model()  # The last good model, should the first rounds diverge.
        yield run


def _first_model(
    task: Task, site: Site, settings: Settings, base: Base, *, resumed: bool
) -> tuple[Weights, Grids]:
    """A resumed run's weights come from its checkpoints, and its grids from the journal."""
    # First, so that two copies of the frozen tensors are never in memory together.
    redrawn = {} if resumed or settings.init else redraw(task, site, settings.seed)
    weights = first_weights(task, site, settings.seed, None if resumed else settings.init, base)
    grids = choose_grids(weights.flat, weights.layout, redrawn)
    return put_on_grids(weights, grids), grids


def _first_download(
    task: Task, site: Site, weights: Weights, grids: Grids, settings: Settings
) -> int:
    if not settings.plan:
        return 0
    layout = weights.layout
    # The settings are still to be chosen, so the defaults stand in for them.
    brief = write_brief(
        b"", task, combine(Settings), layout, np.zeros(len(layout.blocks), "<u8"), grids
    )
    pack = len(task.pack.data) if task.pack else 0
    return brief.ByteSize() + pack + bytes_to_download(weights, grids, task, site, settings.seed)


def _schedule(facts: Facts, choice: Choice, paced: bool, begun: bool) -> None:
    schedule = facts.schedule
    if not paced:
        schedule.wait = 0
    elif not (begun and choice.sets_pace):  # Or devices are resting for as long as they were told.
        schedule.wait = None
    for line in choice.describe():
        log.info("%s", line)


def _fitting_the_past(facts: Facts, done: int, task: Task, settings: Settings) -> Settings:
    # Leaving --init out is no change: it has done its work.
    init = settings.init or facts.settings["init"]
    settings = settings.model_copy(update={"init": init and Path(init)})
    if change := _forbidden_change(facts, task, settings):
        raise FlareError(f"{change}. Change it back, or give the run a new folder.")
    stopping = ("best", "patience")
    facts.out_of_patience &= all(facts.settings.get(k) == getattr(settings, k) for k in stopping)
    if facts.out_of_patience:
        log.info("Patience has ended this run. To go on, raise it with --set patience=….")
        return settings.model_copy(update={"rounds": done})
    if settings.rounds is not None and settings.rounds < done:
        raise FlareError(
            f"rounds cannot be {settings.rounds}: this run has done {done}. "
            "Give a larger number or a new folder."
        )
    return settings


def _forbidden_change(facts: Facts, task: Task, settings: Settings) -> str | None:
    now = settings.model_dump(mode="json")
    pairs = {key: (facts.settings.get(key), now[key]) for key in FIXED_FOR_A_RUN}
    pairs["the task"] = (facts.task, task.name)
    pairs["the task's version"] = (facts.task_version, task.version)
    if (facts.settings.get("epsilon") is None) != (settings.epsilon is None):
        pairs["epsilon"] = (facts.settings.get("epsilon"), settings.epsilon)
    for name, (before, after) in pairs.items():
        if before != after:
            return f"{name} cannot change in mid-run, from {before!r} to {after!r}"
    return None


def _begin(facts: Facts, model: GlobalModel, task: Task, settings: Settings) -> None:
    origin = model.replica.digests.tobytes().hex()
    # Before its first round a run may become another, but a mere restart leaves it the same.
    if origin != facts.origin or _forbidden_change(facts, task, settings):
        facts.run = secrets.token_hex(8)
    facts.task, facts.task_version = task.name, task.version
    facts.origin, facts.trained_weights = origin, model.weights.layout.size


def _stored_grids(facts: Facts, layout: Layout) -> Grids:
    """Refuses a model that is not the one the run began with."""
    began_with = wire.Brief.FromString(bytes.fromhex(facts.layout))
    if difference := layout.difference(layout_in(began_with), "the run's"):
        raise FlareError(f"The task's model has changed: {difference}. Start a new run.")
    return grids_in(began_with, layout)


def _resume(
    facts: Facts, checkpoints: Checkpoints, kept: KeptModels, model: GlobalModel, settings: Settings
) -> None:
    layout = model.weights.layout
    if newest := kept.newest({spec.name: model.weights.tensor(spec) for spec in layout.travelling}):
        model.buffers_round, model.buffers = newest
    log.info("Resuming after round %d.", model.replica.round)
    was, now = (s.model_dump(mode="json") for s in (model.aggregator.settings, settings))
    if changes := {key: now[key] for key in now if now[key] != was[key]}:
        log.info("Changed settings: %s", json.dumps(changes))
        checkpoints.save()
        model.aggregator.settings = settings
        facts.changed = facts.changed | changes
