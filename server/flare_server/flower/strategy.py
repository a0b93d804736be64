"""The server as a Flower strategy."""

import json
import logging
import math
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import platformdirs
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import nn

from flare_common.console.command import log_to_terminal
from flare_common.console.config import combine
from flare_common.errors import FlareError, TransientError
from flare_common.flower.app_terms import AppTerms
from flare_common.flower.internals import run_config_of
from flare_common.settings import Settings
from flare_common.task import Task, load_task
from flare_server.fleet.register import Fleet
from flare_server.flower.app_task import AppTask, EvaluateFn
from flare_server.flower.grid_transport import GridTransport
from flare_server.gateway.gateway import Gateway
from flare_server.progress import watched
from flare_server.serving import serve
from flare_server.storage import metrics_file
from flare_server.storage.run import Run, open_run
from flare_server.transport import Transport

log = logging.getLogger(__name__)

PREDECESSOR_WAIT = 60.0
"""A ServerApp outlives `flwr stop` by up to 25 s, and holds the folder and the port so long."""
FROM_DEVICES = "validation_"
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
    Other keywords are the run's settings, such as `uplink="1kB"`. See docs/reference/flower.md.
    """

    def __init__(
        self,
        task: str | Path | Task | None = None,
        *,
        run: str | Path | None = None,
        data: str | Path | None = None,
        listen: str | None = None,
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
        self._data = _path(data)
        self._listen = listen
        self._fleet, self._insecure = _path(fleet), insecure
        self._watched = partial(
            watched, status=status, status_names=status_names, tensorboard=tensorboard
        )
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
    ) -> Result:
        """Begin the run, or resume the one in its folder. `timeout` is a round's deadline."""
        log_to_terminal()
        if grid is None and self._listen is None:
            raise FlareError("No device can be reached. Pass a grid, or listen='HOST:PORT'.")
        deadline = None if timeout is None else f"{timeout:f}s"
        given: dict[str, Any] = {"rounds": num_rounds, "deadline": deadline}
        task, app = self._task, None
        if task is None:
            if not initial_arrays:
                raise FlareError("Give FlareStrategy a task, or give start() initial_arrays.")
            app = AppTask(initial_arrays, self._model, evaluate_fn, self._evaluate_on_devices)
            run_config = self._run_config or (run_config_of(grid.run) if grid else {})
            terms = replace(
                self._terms,
                run_config=dict(run_config),
                train_config=dict(train_config or {}),
                evaluate_config=dict(evaluate_config or {}),
            )
            task = app.task
            given |= {"task": {"arrays": app.sources}, "app": terms.write()}
        elif initial_arrays or train_config or evaluate_config or evaluate_fn:
            raise FlareError(
                "A task brings its own model, training and test data. "
                "Leave out the task, or pass start() only the grid and num_rounds."
            )
        self.settings = combine(Settings, self.settings.model_dump(exclude_unset=True), given)
        if app is None:
            task.check_options(self.settings.task)
        folder = self.folder = self._named_folder or _new_folder()
        self.summary()
        with ExitStack() as stack:
            run = stack.enter_context(
                open_run(folder, task, self.settings, self._data, wait=PREDECESSOR_WAIT)
            )
            if app:
                app.begin(run)
            transports: list[Transport] = []
            if self._listen:
                transports.append(self._open_gateway(self._listen, stack))
            if grid:
                transports.append(stack.enter_context(GridTransport(grid, self.stop)))
            on_round = stack.enter_context(self._watched(folder, self.settings.rounds))
            if serve(run, transports, self.stop, on_round):
                log.info("The run is complete. Its model is %s.", folder / "model.safetensors")
            else:
                log.info("Stopped after round %d. The same run folder resumes.", run.round)
            return _result(run, app)

    def summary(self) -> None:
        log.info(
            "The algorithm is %s, and the run's folder %s.", self.settings.algorithm, self.folder
        )

    # Flower's loop over these four hands whole models around, which is what FLARE avoids.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        _only_start()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        _only_start()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        _only_start()

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        _only_start()

    def _open_gateway(self, listen: str, stack: ExitStack) -> Gateway:
        fleet = None if self._insecure else Fleet(self._fleet)
        give_up, said = time.monotonic() + PREDECESSOR_WAIT, False
        while True:
            try:
                gateway = stack.enter_context(Gateway(listen, fleet))
            except TransientError as error:
                if time.monotonic() >= give_up or self.stop.wait(0.5):
                    raise
                if not said:
                    log.info("%s Waiting up to %d s for it.", error, PREDECESSOR_WAIT)
                said = True
            else:
                log.info("Listening on port %d.", gateway.port)
                return gateway


def _only_start() -> NoReturn:
    raise FlareError(
        "FlareStrategy runs its rounds itself, so no other strategy can wrap it. Call its start()."
    )


def _path(text: str | Path | None) -> Path | None:
    return Path(text).expanduser().absolute() if text else None


def _new_folder() -> Path:
    """A new one each time, as a Flower user expects each run to begin anew."""
    runs = platformdirs.user_data_path("flare-fl", ensure_exists=True) / "runs"
    runs.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=runs))


def _result(run: Run, app: AppTask | None) -> Result:
    result = Result()
    with (run.folder / metrics_file.NAME).open() as lines:
        for record in map(json.loads, lines):
            number = record["round"]
            figures = ("train_loss", "devices", "up_bytes", "down_bytes")
            result.train_metrics_clientapp[number] = MetricRecord({k: record[k] for k in figures})
            for name, value in record.get("metrics", {}).items():
                side = result.evaluate_metrics_serverapp
                if run.task.test_data is None:
                    side = result.evaluate_metrics_clientapp
                elif run.task.validation_data and name.startswith(FROM_DEVICES):
                    side, name = result.evaluate_metrics_clientapp, name.removeprefix(FROM_DEVICES)
                side.setdefault(number, MetricRecord())[name] = math.nan if value is None else value
    run.weights.load(run.model.replica.values, run.buffers)
    if app:
        app.complete(result)
    else:
        state = run.weights.model.state_dict()
        # An ArrayRecord has no bfloat16.
        result.arrays = ArrayRecord(
            {k: Array(v.float() if v.dtype == torch.bfloat16 else v) for k, v in state.items()}
        )
    return result
