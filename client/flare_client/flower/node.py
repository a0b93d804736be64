"""A device as a Flower node, where each message may get a process of its own."""

import json
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import platformdirs
from flwr.app import ConfigRecord, Context, Message

from flare_client.options import Options
from flare_client.privacy.protecting import Protection
from flare_client.rounds.device import Device
from flare_client.rounds.store import Store
from flare_client.training.learner import Learner
from flare_common.console.command import log_to_terminal
from flare_common.console.config import combine
from flare_common.errors import FlareError
from flare_common.flower.frames import RECORD, reply_to
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.storage.files import owning, replacing

FORMAT = 1
LOCK_WAIT = 60.0
FORMER_NODES = 16


def simulated() -> bool:
    """Whether this is a worker of Flower's simulation engine."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def protection_of(context: Context) -> Protection:
    given = {"max_epsilon": context.node_config.get("flare-max-epsilon")}
    return Protection(combine(Options, given).max_epsilon)


def answer_as_node(
    frame: bytes,
    message: Message,
    context: Context,
    open_learner: Callable[[Site, Path, wire.Brief, TrainingSettings], Learner],
) -> Message:
    log_to_terminal()
    config = context.node_config
    index, count = int(config.get("partition-id", 0)), int(config.get("num-partitions", 1))
    suffix = f"-{index}" if "partition-id" in config else ""
    default = platformdirs.user_data_path("flare-fl") / f"supernode{suffix}"
    home = Path(str(config.get("flare-state", default))).expanduser()
    host = "simulated" if simulated() else socket.gethostname()
    name = str(config.get("flare-name", host + suffix))
    processor = str(config["flare-processor"]) if "flare-processor" in config else None
    trial = simulated() or "partition-id" in config
    site = Site(None, name, home / "task", {}, index, count, processor, trial)
    with _carried(context) if simulated() else owning(home, LOCK_WAIT) as folder:
        device = Device(
            partial(open_learner, site, folder),
            Store(folder),
            name=name,
            identity=name if simulated() else _identity(folder, context),
            export=Path(str(config["flare-export"])) if "flare-export" in config else None,
            save_every=0,
            protection=protection_of(context),
        )
        return reply_to(message, device.answer(frame).frame)


@contextmanager
def _carried(context: Context) -> Iterator[Path]:
    """A simulated node moves from worker to worker, so its files travel in its context."""
    with tempfile.TemporaryDirectory(prefix="flare-") as name:
        folder = Path(name)
        for file, data in context.state.config_records.get(RECORD, ConfigRecord()).items():
            assert isinstance(data, bytes)
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(data)
        yield folder
        files = [path for path in folder.rglob("*") if path.is_file()]
        context.state[RECORD] = ConfigRecord(
            {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        )


def _identity(folder: Path, context: Context) -> str:
    """Who this device is. Flower gives a SuperNode a new id each time it starts."""
    path, node = folder / "node.json", [context.run_id, context.node_id]
    try:
        known = json.loads(path.read_bytes())
        identity, nodes = str(known["identity"]), list(known["nodes"])
    except FileNotFoundError:
        identity, nodes = secrets.token_hex(16), []
    except (ValueError, KeyError, TypeError) as error:
        raise FlareError(f"{path} is damaged. Delete it to join as a new device.") from error
    if node in nodes[:-1]:  # It was replaced here by another, and yet it lives.
        raise FlareError(
            f"Two SuperNodes share {folder}. Give each its own with "
            """--node-config 'flare-state="DIR"'."""
        )
    if node not in nodes:
        with replacing(path, 0o600) as draft:
            nodes = [*nodes[-FORMER_NODES:], node]
            draft.write_text(json.dumps({"format": FORMAT, "identity": identity, "nodes": nodes}))
    return identity
