"""The one place where a device is assembled: its task, its store and its owner's rules."""

import importlib.util
import os
import subprocess
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from flare_client.link.responder import Responder
from flare_client.options import Options
from flare_client.privacy.protecting import Protection
from flare_client.rounds.device import Device
from flare_client.rounds.probation import Probation
from flare_client.rounds.progress import RoundProgress
from flare_client.rounds.store import Store
from flare_client.training.learner import Learner
from flare_client.training.task_learner import open_task_learner
from flare_common.errors import FlareError
from flare_common.protocol.link import split_addresses
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.storage.mounts import reading_data, require_data
from flare_common.task import load_task

if TYPE_CHECKING:
    from flare_client.flower.app_host import AppHost

ONLY_IF_TIMEOUT = 30


def site_of(options: Options) -> Site:
    require_data(options.data)
    state, trial = options.state_folder / "task", "partition" in options.model_fields_set
    name, (index, count) = options.device_name, options.partition
    return Site(options.data, name, state, {}, index, count, options.processor, trial)


def assemble_device(
    options: Options, stop: threading.Event, unpacked: Path | None = None
) -> tuple[Device, Responder]:
    """The device, and what answers for it. `unpacked` is the task file of a checked pack."""
    assert options.server
    if threads := options.threads or share_of_threads(options.server, options.partition[1]):
        torch.set_num_threads(threads)
    state, site = options.state_folder, site_of(options)
    own = load_task(options.task) if options.task and not unpacked else None
    host = app_host(options, state)

    def open_learner(brief: wire.Brief, settings: TrainingSettings) -> Learner:
        # Importing a pack's task is part of its trial, whose failure the operator hears of.
        task = load_task(str(unpacked)) if unpacked else own
        return open_task_learner(task, site, stop, brief, settings)

    device = Device(
        reading_data(options.data)(host.open_learner if host else open_learner),
        Store(state),
        name=site.name,
        export=options.export,
        save_every=options.save_every,
        objection=lambda round: owners_objection(options.only_if),
        on_reply=RoundProgress(),
        stay=options.stay,
        probation=Probation() if unpacked else None,
        protection=Protection(options.max_epsilon),
    )
    return device, host.beside(device) if host else device


def share_of_threads(server: str, devices: int) -> int | None:
    """Devices that split one data set beside their server are taken to share its processor too."""
    host, _ = split_addresses(server)[0]
    loopback = host in ("localhost", "::1") or host.startswith("127.")
    if devices == 1 or not loopback or "OMP_NUM_THREADS" in os.environ:
        return None
    return max(1, torch.get_num_threads() // devices)


def app_host(options: Options, state: Path) -> "AppHost | None":
    if options.app is None:
        return None
    if importlib.util.find_spec("flwr") is None:
        raise FlareError("--app needs Flower. Install flare-fl with its extra: flare-fl[flower].")
    from flare_client.flower.app_host import AppHost  # Only an app pays for importing Flower.

    return AppHost(options, site_of(options), state)


def owners_objection(command: str | None) -> str:
    if command is None:
        return ""
    try:
        code = subprocess.run(command, shell=True, timeout=ONLY_IF_TIMEOUT).returncode
    except subprocess.TimeoutExpired:
        return f"its --only-if command took over {ONLY_IF_TIMEOUT} s"
    return f"its --only-if command exited with {code}" if code else ""
