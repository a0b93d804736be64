"""A round's confusion matrices and figures by class, cut to what a page can show."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypedDict

from flare_server.status.history import partial_metrics
from flare_server.storage.metrics_file import Record

MOST_SHOWN = 16
"""Rows, and columns."""


class Table(TypedDict):
    """One scorer's grid of values. A confusion matrix has true classes down, predicted across."""

    name: str
    round: int
    confusion: bool
    rows: list[int]
    columns: list[int]
    cells: list[list[float | None]]
    shades: list[list[float]]
    """Each cell's share of its row, or else of the largest value."""
    note: str


def tables_in(record: Record) -> Iterator[Table]:
    with suppress(TypeError, IndexError, AttributeError):  # The line may be damaged.
        tables = record.get("tables", {})
        partial = partial_metrics(record | {"metrics": record.get("metrics", {}) | tables})
        for name, values in tables.items():
            rows = values if isinstance(values[0], list) else [values]
            table = _table(name, record["round"], rows)
            if name in partial:
                table["note"] += " Only {devices} of {of} devices.".format_map(record["coverage"])
            yield table


def _table(name: str, round: int, values: list[list[Any]]) -> Table:
    sizes = [[abs(value or 0) for value in row] for row in values]
    rows, columns = [*range(len(values))], [*range(len(values[0]))]
    confusion, note = rows == columns, ""
    if confusion and len(rows) > MOST_SHOWN:
        note = f"The {MOST_SHOWN} most confused of {len(rows)} classes. metrics.jsonl has all."
        mistakes = [sum(sizes[c]) + sum(row[c] for row in sizes) - 2 * sizes[c][c] for c in rows]
        rows = columns = sorted(sorted(rows, key=lambda c: -mistakes[c])[:MOST_SHOWN])
    elif max(len(rows), len(columns)) > MOST_SHOWN:
        note = f"The first of {len(rows)} × {len(columns)} values. metrics.jsonl has all."
        rows, columns = rows[:MOST_SHOWN], columns[:MOST_SHOWN]
    wholes = [sum(row) for row in sizes] if confusion else [max(map(max, sizes))] * len(sizes)
    return Table(
        name=name,
        round=round,
        confusion=confusion,
        rows=rows,
        columns=columns,
        cells=[[values[r][c] for c in columns] for r in rows],
        shades=[[sizes[r][c] / (wholes[r] or 1) for c in columns] for r in rows],
        note=note,
    )
