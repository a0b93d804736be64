"""What a simulation gives back to Python, and its picture."""

import io
import math
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import nn

from flare_common.learning.figures import FROM_DEVICES
from flare_common.task import Task
from flare_server.exporting.export import export
from flare_server.storage.metrics_file import Record

COLUMNS = 3
MOST_PANELS = 12
MOST_LABELLED = 12


class Picture(Figure):
    """A figure that a notebook shows, though pyplot knows nothing of it."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


@dataclass(frozen=True)
class Result:
    """A complete run. As the last value of a notebook's cell, it draws its curves."""

    model: nn.Module = field(repr=False)
    """The published model, in eval mode."""
    history: list[Record] = field(repr=False)
    """The lines of metrics.jsonl, one for each round."""
    folder: Path
    round: int
    """The model's: the last, or the best if `patience` was set."""
    task: Task = field(repr=False)

    def export(
        self, path: str | PathLike[str], format: str = "safetensors", round: int | str | None = None
    ) -> None:
        """As `flare-server export`, which cannot find a task that has no file."""
        export(
            self.folder, Path(path), str(self.round if round is None else round), format, self.task
        )

    def plot(self) -> Picture:
        """A panel for the training loss, for each metric, and for each of `model`'s matrices."""
        curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
        for record in self.history:
            # A private run has no training loss.
            title, key = (
                ("ε", "epsilon") if "epsilon" in record else ("training loss", "train_loss")
            )
            figures = {title: record[key]} | record.get("metrics", {})
            for name, value in figures.items():
                lines = curves.setdefault(name.removeprefix(FROM_DEVICES), {})
                lines.setdefault(name, []).append(
                    (record["round"], math.nan if value is None else value)
                )
        own = (line.get("tables", {}) for line in self.history if line["round"] == self.round)
        tables: dict[str, Any] = next(own, {})
        matrices = {name: rows for name, rows in tables.items() if isinstance(rows[0], list)}
        titles = [*curves][: max(1, MOST_PANELS - len(matrices))]
        count = len(titles) + len(matrices)
        columns, rows = min(count, COLUMNS), math.ceil(count / COLUMNS)
        picture = Picture((3.6 * columns, 2.8 * rows), layout="constrained")
        panels = (picture.add_subplot(rows, columns, place + 1) for place in range(count))
        for title in titles:
            _draw_curves(next(panels), title, curves[title])
        for title, matrix in matrices.items():
            _draw_matrix(next(panels), title, matrix)
        return picture

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()


def _draw_curves(panel: Axes, title: str, lines: dict[str, list[tuple[int, float]]]) -> None:
    for name, points in lines.items():
        panel.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else "", label=name)
    panel.set_title(title if len(lines) > 1 else next(iter(lines)), parse_math=False)
    panel.set_xlabel("round")
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panel.grid(alpha=0.3)
    if len(lines) > 1:
        panel.legend()


def _draw_matrix(panel: Axes, title: str, rows: list[list[float | None]]) -> None:
    cells = [[math.nan if value is None else value for value in row] for row in rows]
    image = panel.imshow(cells, cmap="Blues", aspect="auto")
    low, high = image.get_clim()
    dark = low + 0.6 * (high - low)
    panel.set_title(title, parse_math=False)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    if len(rows) == len(rows[0]):
        panel.set(xlabel="predicted", ylabel="true")
    if max(len(rows), len(rows[0])) <= MOST_LABELLED:
        for y, row in enumerate(cells):
            for x, value in enumerate(row):
                colour = "white" if value > dark else "black"
                text = str(value) if isinstance(value, int) else f"{value:.2g}"
                panel.text(x, y, text, ha="center", va="center", color=colour, size=8)
