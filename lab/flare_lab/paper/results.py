"""Curves as data, as a table and as plots."""

import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from flare_common.algorithms import BUILT_IN
from flare_common.console.units import format_size
from flare_lab.paper.trials import Evaluated, Outcome

FORMAT = 1
PANELS_IN_A_ROW = 3
AXIS_LABELS = {"round": "round", "up_bytes": "bytes sent by one device"}

Cases = dict[str, dict[str, list[Outcome]]]
"""By case, then by algorithm, the outcome of each seed."""


def by_case(outcomes: Iterable[Outcome]) -> Cases:
    cases: Cases = defaultdict(dict)
    for outcome in outcomes:
        cases[outcome.trial.case].setdefault(outcome.trial.algorithm, []).append(outcome)
    return dict(cases)


def mean_points(seeds: Sequence[Outcome]) -> list[Evaluated]:
    """The mean over the seeds, at the rounds that all of them evaluated."""
    by_round = defaultdict(list)
    for point in (point for outcome in seeds for point in outcome.points):
        by_round[point.round].append(point)
    return [
        Evaluated(
            round,
            fmean(point.accuracy for point in points),
            None,
            fmean(point.up_bytes for point in points),
            fmean(point.down_bytes for point in points),
        )
        for round, points in by_round.items()
        if len(points) == len(seeds)
    ]


def write_data(outcomes: Sequence[Outcome], folder: Path) -> None:
    with (folder / "curves.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["case", "algorithm", "seed", *Evaluated._fields])
        for outcome in outcomes:
            names = [outcome.trial.case, outcome.trial.algorithm, outcome.trial.settings.seed]
            writer.writerows([*names, *(v and round(v, 4) for v in p)] for p in outcome.points)
    runs = [
        {"case": c.trial.case, "diverged": c.diverged, "residual_norm": c.residual_norm}
        | c.trial.description
        for c in outcomes
    ]
    text = json.dumps({"version": FORMAT, "runs": runs}, indent=1)
    (folder / "runs.json").write_text(text + "\n", encoding="utf-8")


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[str(row.get(column, "")) for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def summary_row(seeds: Sequence[Outcome]) -> dict[str, object]:
    """How one algorithm ended on one case."""
    trial = seeds[0].trial
    row: dict[str, object] = {"case": trial.case, "algorithm": trial.algorithm, "seeds": len(seeds)}
    if not (points := mean_points(seeds)):
        return row | {"accuracy": "diverged"}
    last, accuracy = points[-1], f"{points[-1].accuracy:.3f}"
    if any(outcome.diverged for outcome in seeds):
        accuracy += ", then diverged"
    elif len(seeds) > 1:
        accuracy += f" ± {np.std([seed.points[-1].accuracy for seed in seeds], ddof=1):.3f}"
    return row | {
        "round": last.round,
        "accuracy": accuracy,
        "up a round": format_size(last.up_bytes / last.round),
        "down a round": format_size(last.down_bytes / last.round),
    }


def colour(algorithm: str, shown: Iterable[str]) -> str:
    """A built-in algorithm has the same colour in every plot."""
    return f"C{list(dict.fromkeys([*BUILT_IN, *shown])).index(algorithm)}"


def panels(count: int, title: str) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, PANELS_IN_A_ROW)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4.2 * columns + 1, 3.4 * rows + 0.3), layout="constrained")
    figure.suptitle(title)
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for panel in axes:
        panel.grid(alpha=0.3)
    return figure, axes


def plot_accuracy(cases: Cases, x: Literal["round", "up_bytes"], title: str, path: Path) -> None:
    figure, axes = panels(len(cases), title)
    for panel, (case, algorithms) in zip(axes, cases.items(), strict=True):
        for algorithm, seeds in algorithms.items():
            points = mean_points(seeds)
            panel.plot(
                [getattr(point, x) for point in points],
                [point.accuracy for point in points],
                ".-",
                color=colour(algorithm, algorithms),
                label=algorithm,
            )
        panel.set(title=case if len(cases) > 1 else "", xlabel=AXIS_LABELS[x])
        panel.set_ylabel("test accuracy")
        if x == "up_bytes":
            panel.set_xscale("log")
            panel.xaxis.set_major_formatter(EngFormatter("B"))
            panel.xaxis.set_minor_formatter(NullFormatter())
    axes[0].legend(fontsize="small")
    figure.savefig(path)
