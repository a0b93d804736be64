"""What an evaluation gives: sums and counts that add up across batches and devices."""

from collections.abc import Iterable
from typing import Any, NamedTuple

Totals = dict[str, tuple[float, float]]
Figures = dict[str, Any]
"""Each is a number, or a table: a list of numbers, or a list of such rows."""

FROM_DEVICES = "validation_"
"""Begins the names of the devices' figures, if the server has figures of its own."""
BATCH_MEAN = "_batch_mean"
"""Ends the name of a figure that is the mean over batches, where the whole set's would differ."""


class Scores(NamedTuple):
    """What a device reports of its validation data."""

    totals: Totals
    examples: int
    states: bytes = b""
    """Of the task's scorers, packed."""


def add(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, pair in part.items():
            _add_to(totals, name, pair)
    for name in [name for name in totals if name + BATCH_MEAN in totals]:
        _add_to(totals, name + BATCH_MEAN, totals.pop(name))  # Not every device could tell.
    return totals


def means(totals: Totals) -> dict[str, float]:
    return {name: total / count for name, (total, count) in totals.items() if count > 0}


def _add_to(totals: Totals, name: str, pair: tuple[float, float]) -> None:
    before, counted = totals.get(name, (0.0, 0.0))
    totals[name] = (before + pair[0], counted + pair[1])
