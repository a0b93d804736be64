"""The server as a Flower strategy."""

import logging
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import nn

from flare_common import codec
from flare_common.console.command import log_to_terminal
from flare_common.console.config import combine
from flare_common.errors import FlareError
from flare_common.flower.app_terms import AppTerms
from flare_common.flower.frames import frame_in
from flare_common.flower.internals import act_as_server_app, run_config_of
from flare_common.learning.stepping import build_optimizers
from flare_common.model.entries import Entries
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_common.task import Task, load_task
from flare_server.flower.app_task import AppTask, EvaluateFn, starting_from, state_of
from flare_server.flower.flowers_loop import InFlowersLoop
from flare_server.flower.grid_transport import GridTransport
from flare_server.flower.own_loop import ShouldStop, drive, overridden
from flare_server.flower.results import History
from flare_server.flower.steering import Steering
from flare_server.gateway.broker.address import read_broker
from flare_server.serving import Server, ServerOptions, assembled
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

PREDECESSOR_WAIT = 60.0
"""A ServerApp outlives `flwr stop` by up to 25 s, and holds the folder and the port so long."""
FEDAVG_KEYWORDS = {
    "fraction_train": "sample",
    "fraction_evaluate": "evaluate_on_devices=True or False",
    "min_available_nodes": "min_devices",
    "min_train_nodes": "min_updates",
    "min_evaluate_nodes": "min_devices",
}


class FlareStrategy(Strategy):
    """Trains a task, or an existing app's arrays, with sparse payloads both ways.

    It reaches the nodes of the grid given to `start` and, with `listen`, `flare-client` devices.
    Override its four methods as you would FedAvg's. Other keywords are the run's settings, such
    as `uplink="1kB"`.
    """

    def __init__(
        self,
        task: str | Path | Task | None = None,
        *,
        run: str | Path | None = None,
        data: str | Path | None = None,
        listen: str | None = None,
        broker: str | None = None,
        broker_login: str | Path | None = None,
        broker_ca: str | Path | None = None,
        fleet: str | Path | None = None,
        insecure: bool = False,
        status: str | None = None,
        status_names: Iterable[str] = (),
        tensorboard: bool = False,
        model: nn.Module | None = None,
        evaluate_on_devices: bool = True,
        run_config: Mapping[str, Any] | None = None,
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        weighted_by_key: str = "num-examples",
        settings: Settings | None = None,
        **more_settings: Any,
    ) -> None:
        self.stop = threading.Event()
        """Setting it makes `start` return after the round in hand."""
        self.folder = self._named_folder = _path(run)
        self._task = load_task(str(task)) if isinstance(task, str | Path) else task
        nats = read_broker(broker, _path(broker_login), _path(broker_ca)) if broker else None
        shown = status, status_names, tensorboard
        self._options = ServerOptions(
            _path(data), listen, _path(fleet), insecure, None, *shown, PREDECESSOR_WAIT, nats
        )
        self._steering: Steering | None = None
        self._leave: Callable[[], object] = lambda: None
        self._model = model
        self._evaluate_on_devices = evaluate_on_devices
        self._run_config = run_config
        self._terms = AppTerms({}, {}, {}, arrayrecord_key, configrecord_key, weighted_by_key)
        if theirs := next((key for key in more_settings if key in FEDAVG_KEYWORDS), None):
            raise FlareError(f"{theirs} is FedAvg's. Use {FEDAVG_KEYWORDS[theirs]} in its place.")
        base = settings.model_dump(exclude_unset=True) if settings else {}
        self.settings = combine(
            Settings, self._task.settings if self._task else {}, base, more_settings
        )

    def start(
        self,
        grid: Grid | None = None,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        should_stop: ShouldStop | None = None,
    ) -> Result:
        """Begin the run, or resume the one in its folder. `timeout` is a round's deadline."""
        deadline = None if timeout is None else f"{timeout:f}s"
        given = {"rounds": num_rounds, "deadline": deadline}
        if should_stop:
            given |= self._evaluating_often()
        configs = dict(train_config or {}), dict(evaluate_config or {})
        with ExitStack() as stack:
            steering, app = self._open(
                Steering, stack, grid, initial_arrays, given, *configs, evaluate_fn
            )
            stack.callback(setattr, self, "_steering", None)
            scorer = steering.server.coordinator.scorer
            scorer.awaited = should_stop is not None
            history = History(steering.run, scorer, app.scored if app else {})
            overrides = overridden(self, FlareStrategy)
            drive(self, overrides, steering, grid, *configs, history, should_stop)
            return history.so_far()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A message for each node that is to train. Of its config, only changes will travel."""
        if server_round == 1 and type(self._steering) is not Steering:
            with ExitStack() as stack:
                steering, _ = self._open(
                    InFlowersLoop, stack, grid, arrays, self._evaluating_often(), dict(config), {}
                )
                # Flower's loop never says that it has ended.
                self._leave = weakref.finalize(self, _leave, steering.server, stack.pop_all())
        return self._steered().configure("train", arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Decode and check these updates, and commit the round. One left out is not lost.

        The arrays are None if there were too few updates, or if no override would read them.
        """
        return self._steered().aggregate_updates(replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A message for each node that is to score the model."""
        return self._steered().configure("validate", arrays, config)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Each metric over all the examples of these replies."""
        steering = self._steered()
        metrics = steering.aggregate_scores(replies)
        if steering.server.coordinator.done:
            self._leave()
        return metrics

    def update_in(self, reply: Message) -> Entries:
        """A train reply's indices and values, within the flat vector of trained weights."""
        payload = wire.Reply.FromString(frame_in(reply) or b"").update.payload
        return codec.decode(payload, self._steered().run.layout.size)

    def summary(self) -> None:
        log.info("The algorithm is %s.", self.settings.algorithm)

    def close(self) -> None:
        """End a run that Flower's own `start` has driven, and give its devices the final model."""
        if self._steering and self._steering.paused_at("reported"):
            self._steering.run.end()
            self._steering.server.run_out()
        self._leave()
        self._steering = None

    def _evaluating_often(self) -> dict[str, Any]:
        """For a caller that may look at the figures of any round."""
        return {"eval_every": self.settings.eval_every or 1}

    def _steered(self) -> Steering:
        if self._steering is None:
            raise FlareError("No run is open. One begins with start(), or with round 1.")
        return self._steering

    def _open(
        self,
        kind: type[Steering],
        stack: ExitStack,
        grid: Grid | None,
        arrays: ArrayRecord | None,
        given: dict[str, Any],
        train_config: dict[str, Any],
        evaluate_config: dict[str, Any],
        evaluate_fn: EvaluateFn | None = None,
    ) -> tuple[Steering, AppTask | None]:
        self.close()
        log_to_terminal()
        if grid is None and not self._options.has_gateways:
            raise FlareError("No device can be reached. Pass a grid, or listen='HOST:PORT'.")
        task, app, terms = self._task, None, self._terms
        if task is None:
            if not arrays:
                raise FlareError("Give FlareStrategy a task, or give start() initial_arrays.")
            app = AppTask(arrays, self._model, evaluate_fn, self._evaluate_on_devices)
            terms = replace(
                terms,
                run_config=dict(self._run_config or (run_config_of(grid.run) if grid else {})),
                train_config=train_config,
                evaluate_config=evaluate_config,
            )
            task, given = app.task, given | {"task": {"arrays": app.sources}, "app": terms.write()}
        elif evaluate_config or evaluate_fn:
            raise FlareError("A task brings its own evaluation. Give start() none.")
        elif arrays:
            task = starting_from(arrays, task)
        self.settings = combine(Settings, self.settings.model_dump(exclude_unset=True), given)
        if app is None:
            task.check_options(self.settings.task)
        act_as_server_app(1)
        folder = self.folder = self._named_folder or _new_folder()
        log.info("The run's folder is %s.", folder)
        nodes = [stack.enter_context(GridTransport(grid, self.stop))] if grid else []
        evaluation = app.evaluation if app else None
        server = stack.enter_context(
            assembled(folder, task, self.settings, self._options, self.stop, nodes, evaluation)
        )
        if app and not server.run.round:
            app.score(0, server.run.model.loaded())
        if not app and (kind is InFlowersLoop or overridden(self, FlareStrategy)):
            terms = replace(terms, train_config=_defaults_of(server.run))
        self._steering = kind(server, terms, app.arrays_of if app else state_of)
        return self._steering, app


def _leave(server: Server, stack: ExitStack) -> None:
    with stack:
        if not server.coordinator.done:
            server.coordinator.stop()
            server.run_out()


def _defaults_of(run: Run) -> dict[str, Any]:
    """What a task's train config begins with, so that an override can scale it."""
    first, *_ = build_optimizers(run.task, run.model.weights, run.site)
    settings = run.settings
    rate = settings.lr or float(first.param_groups[0]["lr"])
    return {"lr": rate, "steps": settings.steps, "batch_size": settings.batch_size}


def _path(text: str | Path | None) -> Path | None:
    return Path(text).expanduser().absolute() if text else None


def _new_folder() -> Path:
    """A new one each time, as a Flower user expects each run to begin anew."""
    runs = platformdirs.user_data_path("flare-fl", ensure_exists=True) / "runs"
    runs.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=runs))
