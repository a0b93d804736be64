"""Telling whoever watches how the run goes."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from flare_common.console.progress import Meter
from flare_common.console.units import format_size
from flare_common.errors import FlareError
from flare_server.status.headlines import doubts
from flare_server.status.page import REPORT
from flare_server.status.reading import RunReader
from flare_server.status.tensorboard import tensorboard_log
from flare_server.status.web import status_page
from flare_server.storage.metrics_file import Record
from flare_server.wording import count_of

log = logging.getLogger(__name__)


class Progress:
    """A bar on a terminal, or lines in a log. Evaluated rounds get a line in both."""

    def __init__(self, rounds: int | None, meter: Meter | None = None) -> None:
        self._rounds, self._newest = rounds, 0
        self._meter = meter or Meter(log)

    def __call__(self, record: Record) -> None:
        round = record["round"]
        figures = {"train loss": record["train_loss"]} | record.get("metrics", {})
        parts = [
            count_of(record["devices"], "device"),
            f"{format_size(record['up_bytes'])} up",
            f"{format_size(record['down_bytes'])} down",
            *(f"{name} {value:.4g}" for name, value in figures.items() if value is not None),
        ]
        if "epsilon" in record:
            parts.append(f"ε {record['epsilon']:.4g}")
        if (covered := record.get("coverage")) and covered["devices"] < covered["of"]:
            parts.append(f"scored on only {covered['devices']} of {covered['of']} devices")
        title = f"Round {round}/{self._rounds}" if self._rounds else f"Round {round}"
        self._newest = done = max(round, self._newest)  # A slow evaluation is of an older round.
        self._meter.show(title, ", ".join(parts), done, self._rounds, keep="metrics" in record)

    def close(self) -> None:
        self._meter.close()


def log_ending(run: Path, complete: bool) -> None:
    """A run's last lines, which end with any reason not to trust its model."""
    reader = RunReader(run)
    try:
        found = doubts(reader.read())
    except FlareError:  # The report's warning has said why.
        found = []
    if complete:
        log.info("The report is %s.", run / REPORT)
        log.info("The run is complete. Its model is %s.", run / "model.safetensors")
    else:
        round = reader.history.last.get("round", 0)
        log.info("Stopped after round %d. Start it again with this folder to resume.", round)
    for doubt in found:
        log.warning("%s", doubt)


@contextmanager
def watched(
    run: Path,
    rounds: int | None,
    status: str | None = None,
    status_names: Iterable[str] = (),
    tensorboard: bool = False,
) -> Iterator[Callable[[Record], None]]:
    """Show a run in every way: the page, progress and TensorBoard. Yields serve's on_round.

    `status` and `status_names` are the address and names of `status_page`.
    """
    with ExitStack() as stack:
        listeners: list[Callable[[Record], None]] = [stack.enter_context(closing(Progress(rounds)))]
        if tensorboard:
            listeners.append(stack.enter_context(tensorboard_log(run)))
        stack.enter_context(status_page(run, status, status_names))

        def on_round(record: Record) -> None:
            for listener in listeners:
                listener(record)

        yield on_round
