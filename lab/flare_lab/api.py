"""Simulating from Python, as a guest in someone's program or notebook."""

import html
import logging
import math
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from flare_common.console.config import combine
from flare_common.console.progress import LogHandler, Meter
from flare_common.errors import FlareError
from flare_common.model.sharing import unshared
from flare_common.settings import Settings
from flare_common.task import Task, from_module, load_task
from flare_lab import simulation
from flare_lab.result import Result
from flare_server.exporting.choosing import Choice
from flare_server.exporting.rebuilt import Rebuilt
from flare_server.progress import Progress
from flare_server.status.headlines import doubts
from flare_server.status.reading import RunReader
from flare_server.storage.base_model import PUBLISHED
from flare_server.storage.metrics_file import MetricsFile
from flare_server.storage.model_file import ModelFile

log = logging.getLogger(__name__)

Place = str | PathLike[str]
USUAL_ROUNDS = 200
REDRAW_EVERY = 0.25


def simulate(
    task: Place | ModuleType | Task,
    devices: int | Sequence[Place] = 10,
    rounds: int | None = None,
    data: Place | None = None,
    run: Place | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    presence: float = 1.0,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train `task` on a simulated fleet, or resume the run in the folder `run`.

    `task` is a file, an installed task's name, a module or a `flare_common.Task`. `devices` is how
    many share `data`, or a data folder for each. `rounds` is the task's own setting, or else 200.
    `options` become `site.options`, and any other keyword is a setting, such as `uplink="1kB"`.
    Without `run`, the run gets a new folder under `runs/`.

    An interrupt stops the run where it can be resumed, and then raises KeyboardInterrupt.
    """
    fleet = _fleet(devices)
    if not 0 <= presence <= 1:
        raise FlareError(f"presence cannot be {presence}: it is a share, from 0 to 1.")
    with _own_import_path():
        loaded = _task_from(task)
        given = {"rounds": rounds, "task": options and dict(options)}
        chosen = combine(Settings, {"rounds": USUAL_ROUNDS}, loaded.settings, given, settings)
        loaded.check_options(chosen.task)
        folder = _new_folder(loaded.name) if run is None else Path(run).expanduser()
        place = None if data is None else Path(data).expanduser()
        shown = Progress(chosen.rounds, meter := _meter(progress))
        with closing(shown), _interruptible() as stop:
            complete = simulation.simulate(
                loaded, folder, chosen, fleet, place, presence=presence, stop=stop, on_round=shown
            )
        if stop.is_set() or not complete:
            raise KeyboardInterrupt(f"Stopped. To resume, call again with run={str(folder)!r}.")
        if (status := RunReader(folder).read())["notice"]:
            last = status["round"]
            meter.show(f"Ended at round {last}", status["notice"], last, last, keep=True)
            meter.close()
        for doubt in doubts(status):
            log.warning("%s", doubt)
        with ModelFile(folder / PUBLISHED) as published:
            round = published.metadata["round"]
        rebuilt = Rebuilt(Choice(folder, round), loaded, place)
        rebuilt.load(model := rebuilt.model())
    return Result(
        model.eval(), MetricsFile(folder).records(), folder.absolute(), int(round), loaded
    )


def _fleet(devices: Any) -> int | list[Path]:
    if isinstance(devices, Integral) and int(devices) > 0:
        return int(devices)
    if not isinstance(devices, list | tuple) or not devices:
        raise FlareError(f"devices cannot be {devices!r}. Give a count, or a folder for each.")
    folders = [Path(device).expanduser() for device in devices]
    if absent := [folder for folder in folders if not folder.exists()]:
        raise FlareError(f"The device's data {absent[0]} does not exist.")
    if len({folder.name for folder in folders}) < len(folders):
        raise FlareError("A device is named after its folder, so give each folder its own name.")
    return folders


def _task_from(task: object) -> Task:
    if isinstance(task, str | PathLike):
        return load_task(str(Path(task).expanduser()))
    if isinstance(task, ModuleType):
        task = from_module(task, task.__name__.rpartition(".")[2])
    if not isinstance(task, Task):
        raise FlareError(
            f"task cannot be a {type(task).__name__}. Give a file, an installed task's name, "
            "a module, or flare_common.Task(model=…, train_data=…)."
        )
    if isinstance(task.model, nn.Module):
        raise FlareError("A task's model is a function that builds it: model=lambda site: net.")
    # Rebuilding or exporting the result must not change a network from an earlier cell either.
    return replace(task, model=unshared(task.model))


def _new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path("runs", Path(tempfile.mkdtemp(prefix=f"{name}-", dir="runs")).name)


@contextmanager
def _own_import_path() -> Iterator[None]:
    before = [*sys.path]
    try:
        yield
    finally:
        sys.path[:] = before


@contextmanager
def _interruptible() -> Iterator[threading.Event]:
    """The first interrupt sets the event. A second goes to the host's own handler."""
    stop, own = threading.Event(), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(own):
        yield stop
        return

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, own)
        stop.set()

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, own)


def _meter(shown: bool) -> Meter:
    # Made apart from the host's loggers, whose levels and handlers stay as they are.
    own = logging.Logger(__name__, logging.INFO if shown else logging.WARNING)
    own.addHandler(LogHandler())
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _NotebookMeter(own) if shown and hasattr(shell, "kernel") else Meter(own)


class _NotebookMeter(Meter):
    """One line of the cell's output, redrawn. It needs no widgets."""

    _output: Any = None
    _line: dict[str, str] | None = None
    _drawn_at = -math.inf
    _figures = ""

    def show(
        self, title: str, detail: str, done: float, total: float | None, *, keep: bool = False
    ) -> None:
        if keep:  # An evaluation's figures stay up until the next.
            self._figures = f"{title}: {detail}"
        lines = [*filter(None, dict.fromkeys([f"{title}: {detail}", self._figures]))]
        bar = f'<progress value="{done}" max="{total}"></progress> '
        text = "<br>".join(map(html.escape, lines))
        self._line = {"text/html": bar + text, "text/plain": "\n".join(lines)}
        if time.monotonic() >= self._drawn_at + REDRAW_EVERY:
            self.close()

    def close(self) -> None:
        if self._line and self._output:
            self._output.update(self._line, raw=True)
        elif self._line:
            display = sys.modules["IPython.display"].display
            self._output = display(self._line, raw=True, display_id=True)
        self._line, self._drawn_at = None, time.monotonic()
