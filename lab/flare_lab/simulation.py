"""A whole fleet on one machine: the same devices, server and bytes, with no sockets."""

import math
import random
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import psutil
import torch
from torch import Tensor

from flare_client.privacy.protecting import Protection
from flare_client.rounds.device import Device, in_memory
from flare_client.rounds.run_state import settings_in
from flare_client.rounds.store import Store
from flare_client.training.check_once import CheckOnce
from flare_client.training.data import Turn
from flare_client.training.task_learner import TaskLearner, open_task_learner
from flare_common import codec
from flare_common.errors import FlareError
from flare_common.model.entries import Entries
from flare_common.model.sharing import unshared
from flare_common.model.weights import Weights
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings, TrainingSettings
from flare_common.site import Site
from flare_common.task import Task
from flare_lab.crews import at_work, crew_count
from flare_server.serving import serve
from flare_server.storage.journal import journal_path
from flare_server.storage.metrics_file import Record
from flare_server.storage.opening import open_run

ATTEMPTS = 3
MEMORY_SHARE = 0.5
LONG_LOG = 256_000_000


class Allocator:
    """Hands out memory until `room` bytes are used, and files mapped from `folder` after that."""

    def __init__(self, folder: Path, room: float) -> None:
        self._folder = folder
        self._room = room
        for left_behind in folder.glob("mapped-*"):
            left_behind.unlink()

    def __call__(self, size: int, processor: torch.device) -> Tensor:
        self._room -= 4 * size
        if self._room >= 0 or not size:
            return in_memory(size, processor)
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix="mapped-", delete=False) as file:
            for start in range(0, 4 * size, 1 << 20):  # A full disk fails here, not later.
                file.write(bytes(min(1 << 20, 4 * size - start)))
        mapped = torch.from_file(file.name, shared=True, size=size, dtype=torch.float32)
        with suppress(PermissionError):  # Windows keeps a mapped file, until the next start.
            Path(file.name).unlink()
        return mapped


class SharedDecoder:
    """Devices are sent the same delta one after another, and only read it, so one decodes it."""

    def __init__(self) -> None:
        self._last: tuple[tuple[bytes, int], Entries] | None = None

    def __call__(self, payload: bytes, size: int) -> Entries:
        if self._last is None or self._last[0] != (payload, size):
            self._last = (payload, size), codec.decode(payload, size)
        return self._last[1]


def simulate(
    task: Task,
    folder: Path,
    settings: Settings,
    devices: int | Sequence[Path],
    data: Path | None = None,
    *,
    presence: float = 1.0,
    memory: float | None = None,
    stop: threading.Event | None = None,
    on_round: Callable[[Record], None] = lambda record: None,
) -> bool:
    """Run or resume in `folder`, and return whether the run is complete.

    `devices` is how many share `data`, or a data folder for each. In each round, the share
    `presence` of them takes part. Their state goes to disk past `memory` bytes.
    """
    task = replace(task, model=unshared(task.model))
    state = journal_path(folder).parent / "devices"
    sites = _sites(devices, data, state, settings)
    if settings.min_updates > len(sites):
        raise FlareError(f"min_updates cannot be over the {len(sites)} devices simulated.")
    settings = settings.model_copy(update={"min_devices": len(sites)})
    if memory is None:
        memory = MEMORY_SHARE * psutil.virtual_memory().total

    check_once, first = CheckOnce(), list[Weights]()

    def open_learner(index: int, brief: wire.Brief, told: TrainingSettings) -> TaskLearner:
        turn = Turn(index, len(sites))
        learner = open_task_learner(task, sites[index], None, brief, told, check_once, turn)
        # Each has a model of its own. They train in turn, so one set of weights serves them all.
        if not first:
            first.append(learner.weights)
        elif learner.weights.layout.tensors == first[0].layout.tensors:
            learner.weights.share(first[0])
        return learner

    @lru_cache(maxsize=2)
    def present_in(round: int) -> set[int]:
        draw = random.Random(f"{settings.seed} {round}")
        return set(draw.sample(range(len(sites)), max(1, int(presence * len(sites) + 0.5))))

    def absence(index: int, round: int) -> str:
        return "" if index in present_in(round) else "it is absent"

    with open_run(folder, task, settings, data, durable=False, paced=False) as run:
        if run.round and len(run.devices) != len(sites):
            raise FlareError(f"devices cannot change in mid-run: this run has {len(run.devices)}.")
        needed = 8 * run.layout.size * len(sites)
        processor = run.model.weights.processor
        if processor.type == "cuda" and needed > MEMORY_SHARE * torch.cuda.mem_get_info()[0]:
            processor = torch.device("cpu")
            sites = [replace(site, processor="cpu") for site in sites]
        crews = crew_count(len(sites), processor)
        allocate = Allocator(state.parent, memory / crews if processor.type == "cpu" else needed)
        decode = SharedDecoder()
        fleet = [
            Device(
                partial(open_learner, index),
                Store(site.state.parent),
                name=site.name,
                objection=partial(absence, index) if presence < 1 else lambda round: "",
                allocate=allocate,
                decode=decode,
                save_every=math.inf,
                protection=Protection(simulated=True),
            )
            for index, site in enumerate(sites)
        ]
        if crews > 1:
            with suppress(Exception):  # Its device will meet any error again, and report it.
                # What the task loads once, and the check before round 1, then serve every crew.
                open_learner(0, run.brief, settings_in(run.brief))
        with at_work(fleet, crews, state.parent, max(LONG_LOG, 2 * needed), run.round > 0) as work:
            complete = serve(run, [work], stop, on_round, attempts=ATTEMPTS)
    return complete


def _sites(
    devices: int | Sequence[Path], data: Path | None, state: Path, settings: Settings
) -> list[Site]:
    if isinstance(devices, int):
        sites = [Site(data, f"device-{i}", index=i, count=devices) for i in range(devices)]
    else:
        sites = [Site(folder, folder.name) for folder in devices]
    told = partial(replace, options=settings.task, processor=settings.processor)
    return [told(site, state=state / site.name / "task") for site in sites]
