"""A whole fleet in one process: the same devices, server and bytes, with no sockets."""

import random
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import psutil
import torch
from torch import Tensor

from flare_client.rounds.device import Device, in_memory
from flare_client.rounds.store import Store
from flare_client.training.task_learner import TaskLearner
from flare_common.errors import FlareError
from flare_common.model.weights import Weights, best_processor
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings, TrainingSettings
from flare_common.site import Site
from flare_common.task import Task
from flare_server.serving import serve
from flare_server.storage.journal import journal_path
from flare_server.storage.metrics_file import Record
from flare_server.storage.opening import open_run
from flare_server.transport import Event, Joined, Received

ATTEMPTS = 3
MEMORY_SHARE = 0.5


class InProcess:
    """A transport whose devices answer before `send` returns."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices

    def attach(self, deliver: Callable[[Event], None]) -> None:
        self._deliver = deliver
        for node, device in enumerate(self._devices):
            deliver(Joined(node, device.name, device.name))

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        for node, frame in frames:
            answer = self._devices[node].answer(frame)
            if answer.fatal:
                raise FlareError(answer.fatal)
            self._deliver(Received(node, answer.frame))

    def limit_frames(self, size: int) -> None:
        """These devices are trusted."""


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
    state = journal_path(folder).parent / "devices"
    sites = _sites(devices, data, state, settings)
    if settings.min_updates > len(sites):
        raise FlareError(f"min_updates cannot be over the {len(sites)} devices simulated.")
    settings = settings.model_copy(update={"min_devices": len(sites), "every": 0.0})
    processor = best_processor()
    if memory is None:
        memory = MEMORY_SHARE * psutil.virtual_memory().total

    @cache
    def shared_weights() -> Weights:
        # Devices train one after another, and each starts by loading its replica.
        return Weights(task.seeded_model(sites[0], settings.seed), processor)

    def open_learner(site: Site, brief: wire.Brief, told: TrainingSettings) -> TaskLearner:
        site.state.mkdir(parents=True, exist_ok=True)
        return TaskLearner(task, site, shared_weights(), told.seed, sharers=len(sites))

    def absence(index: int, round: int) -> str:
        draw = random.Random(f"{settings.seed} {round}")
        present = draw.sample(range(len(sites)), max(1, int(presence * len(sites) + 0.5)))
        return "" if index in present else "it is absent"

    with open_run(folder, task, settings, data, durable=False) as run:
        if run.round and len(run.devices) != len(sites):
            raise FlareError(f"devices cannot change in mid-run: this run has {len(run.devices)}.")
        needed = 8 * run.layout.size * len(sites)
        if processor.type == "cuda" and needed > MEMORY_SHARE * torch.cuda.mem_get_info()[0]:
            processor = torch.device("cpu")
        allocate = Allocator(state.parent, memory if processor.type == "cpu" else needed)
        fleet = [
            Device(
                partial(open_learner, site),
                Store(site.state.parent),
                name=site.name,
                objection=partial(absence, index) if presence < 1 else lambda round: "",
                allocate=allocate,
            )
            for index, site in enumerate(sites)
        ]
        complete = serve(run, [InProcess(fleet)], stop, on_round, attempts=ATTEMPTS)
        for device in fleet:
            device.save()
    return complete


def _sites(
    devices: int | Sequence[Path], data: Path | None, state: Path, settings: Settings
) -> list[Site]:
    if isinstance(devices, int):
        sites = [Site(data, f"device-{i}", index=i, count=devices) for i in range(devices)]
    else:
        sites = [Site(folder, folder.name) for folder in devices]
    return [replace(s, state=state / s.name / "task", options=settings.task) for s in sites]
