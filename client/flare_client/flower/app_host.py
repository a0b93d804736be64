"""`flare-client --app`: a Flower ClientApp on this device, in a process that stays warm."""

import importlib
import logging
import secrets
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from flare_client.flower.app_learner import AppLearner
from flare_client.link.responder import Answer, Responder
from flare_client.options import Options
from flare_client.rounds.device import Device
from flare_common.console.config import read_assignments
from flare_common.errors import FlareError, printable
from flare_common.flower.app_terms import FLOWER_MESSAGE, AppTerms
from flare_common.flower.internals import ErrorCode, read_message, write_message
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.site import Site

log = logging.getLogger(__name__)


class AppHost:
    """Stands in for a SuperNode: it loads the app and keeps its context."""

    def __init__(self, options: Options, site: Site, state: Path) -> None:
        assert options.app is not None
        if options.task:
            raise FlareError("--task and --app each say what to train. Give one of them.")
        self._state = state
        config = _node_config(options, site, state)
        self._context = Context(0, secrets.randbits(63), config, RecordDict(), {})
        self._app = load_app(options.app)

    def open_learner(self, brief: wire.Brief, settings: TrainingSettings) -> AppLearner:
        self._enter_run(int.from_bytes(brief.run))
        return AppLearner(self._app, self._context, self._state, brief, settings)

    def beside(self, device: Device) -> Responder:
        self._device = device
        return self

    def idle(self) -> None:
        self._device.idle()

    def answer(self, frame: bytes) -> Answer:
        """Round frames go to the device, and Flower's own messages straight to the app."""
        if not frame.startswith(FLOWER_MESSAGE):
            return self._device.answer(frame)
        terms, _, body = frame.removeprefix(FLOWER_MESSAGE).partition(b"\n")
        if not terms:
            return Answer(FLOWER_MESSAGE, finished=True)
        try:
            message, run_config = read_message(body), AppTerms.read(terms).run_config
        except Exception as error:  # Flower's parser has no error of its own.
            fatal = f"The server's message cannot be read: {printable(repr(error))}."
            fatal += " Install its version of flwr here."
            return Answer(FLOWER_MESSAGE, fatal=fatal, wrong_server=True)
        self._enter_run(message.metadata.run_id)
        node = message.metadata.dst_node_id
        try:
            if excuse := self._device.protection.objection() or self._device.objection(0):
                reply = Message(Error(ErrorCode.NODE_UNAVAILABLE, excuse), reply_to=message)
            else:
                context = replace(self._context, node_id=node, run_config=run_config)
                reply = self._app(message, context)
            return Answer(FLOWER_MESSAGE + write_message(reply))
        except Exception as error:  # The app's own code may raise anything.
            log.exception("The app failed.")
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, printable(repr(error)))
            return Answer(FLOWER_MESSAGE + write_message(Message(failure, reply_to=message)))

    def _enter_run(self, run_id: int) -> None:
        if run_id != self._context.run_id:
            self._context = replace(self._context, run_id=run_id, state=RecordDict())


def load_app(reference: str) -> ClientApp:
    """Import what the device's owner named, looking in the current folder first as Flower does."""
    name, _, attribute = (part.strip() for part in reference.partition(":"))
    if not attribute or not all(part.isidentifier() for part in name.split(".")):
        raise FlareError(f"--app cannot be {reference!r}. Write MODULE:ATTR, such as client:app.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise FlareError(
            f"--app {reference} cannot be loaded: {error}. "
            "Install it, or start flare-client in the app's folder."
        ) from error
    app = getattr(module, attribute, None)
    if not isinstance(app, ClientApp):
        raise FlareError(f"{name} has no ClientApp named '{attribute}'. Correct --app.")
    return app


def _node_config(options: Options, site: Site, state: Path) -> UserConfig:
    config: UserConfig = {
        "partition-id": site.index,
        "num-partitions": site.count,
        "flare-name": site.name,
        "flare-state": str(state / "node"),
    }
    if site.data:
        config["data"] = str(site.data)
    try:
        assignments = shlex.split(options.node_config or "")
    except ValueError as error:
        raise FlareError(f"--node-config cannot be read: {error}.") from error
    return config | read_assignments(assignments)
