"""A device as a process: its folder, its owner's rules and its connection."""

import importlib.util
import os
import socket
import subprocess
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
import torch

from flare_client.link.connection import serve
from flare_client.options import Options
from flare_client.rounds.device import Device
from flare_client.rounds.progress import RoundProgress
from flare_client.rounds.store import Store
from flare_client.training.task_learner import open_task_learner
from flare_common.errors import FlareError
from flare_common.protocol.link import split_address
from flare_common.site import Site
from flare_common.storage.files import owning
from flare_common.storage.mounts import reading_data, require_data
from flare_common.task import load_task

if TYPE_CHECKING:
    from flare_client.flower.app_host import AppHost

ONLY_IF_TIMEOUT = 30


def site_of(options: Options) -> Site:
    index, count = options.partition
    name = options.name or socket.gethostname() + (f"-{index}" if count > 1 else "")
    require_data(options.data)
    state, trial = state_folder(options) / "task", "partition" in options.model_fields_set
    return Site(options.data, name, state, {}, index, count, options.processor, trial)


def state_folder(options: Options) -> Path:
    index, count = options.partition
    default = "device" if count == 1 else f"device-{index}"
    return options.state or platformdirs.user_data_path("flare-fl") / default


def run_device(options: Options, stop: threading.Event) -> None:
    if options.server is None:
        raise FlareError("Name the server: flare-client --server HOST:9092.")
    if options.export and options.export.is_dir():
        raise FlareError(f"--export {options.export} is a folder. Name the file to write.")
    if threads := options.threads or share_of_threads(options.server, options.partition[1]):
        torch.set_num_threads(threads)
    state, site = state_folder(options), site_of(options)
    task = load_task(options.task) if options.task else None
    host = app_host(options, state)
    open_learner = host.open_learner if host else partial(open_task_learner, task, site, stop)
    with owning(state):
        device = Device(
            reading_data(options.data)(open_learner),
            Store(state),
            name=site.name,
            export=options.export,
            save_every=options.save_every,
            objection=lambda round: owners_objection(options.only_if),
            on_reply=RoundProgress(),
            stay=options.stay,
        )
        try:
            serve(host.beside(device) if host else device, options, state, site.name, stop)
        except FlareError:
            device.save()
            raise
        device.close()


def share_of_threads(server: str, devices: int) -> int | None:
    """Devices that split one data set beside their server are taken to share its processor too."""
    host, _ = split_address(server)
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
