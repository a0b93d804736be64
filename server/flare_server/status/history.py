"""A run's totals and curves, kept up with metrics.jsonl in bounded memory."""

import math
from collections import deque
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from flare_common.learning.figures import FROM_DEVICES
from flare_common.protocol.carrier import HELD
from flare_server.planning.costs import RoundCost
from flare_server.storage.metrics_file import MetricsFile, Record

MOST_POINTS = 400
MOST_CURVES = 128
PACE_ROUNDS = 200
TRAIN_LOSS = "training loss"
PARTIAL = " (partial)"
"""Ends the name of a curve of figures that lack some devices."""


def partial_metrics(record: Record) -> list[str]:
    """The metrics of a line that lack some of the fleet. The server's own test figures never do."""
    names, covered = list(record.get("metrics", ())), record.get("coverage")
    if not covered or not 0 < covered["devices"] < covered["of"]:
        return []
    return [name for name in names if name.startswith(FROM_DEVICES)] or names


def named_metrics(record: Record) -> dict[str, float | None]:
    """A line's metrics, under the names of their curves."""
    partial, metrics = partial_metrics(record), record.get("metrics", {})
    return {name + PARTIAL * (name in partial): value for name, value in metrics.items()}


class Point(NamedTuple):
    """A value, and what the run had cost by then."""

    round: int
    seconds: float
    bytes: int
    value: float
    planned_seconds: float = 0
    carrier_bytes: float = 0
    """One device's."""


class Curve:
    """Past MOST_POINTS values, each point is the mean of a stretch of them, placed at its end."""

    def __init__(self, first: Point) -> None:
        self.first = self.latest = first
        self._closed = [first]
        self._stretch = 1
        self._sum, self._count = 0.0, 0

    def add(self, point: Point) -> None:
        self.latest = point
        self._sum += point.value / self._stretch
        self._count += 1
        if self._count < self._stretch:
            return
        self._closed.append(point._replace(value=self._sum))
        self._sum, self._count = 0.0, 0
        if len(self._closed) == MOST_POINTS:
            pairs = zip(self._closed[::2], self._closed[1::2], strict=True)
            self._closed = [b._replace(value=a.value / 2 + b.value / 2) for a, b in pairs]
            self._stretch *= 2

    def points(self) -> list[Point]:
        if not self._count:
            return list(self._closed)
        return [*self._closed, self.latest._replace(value=self._sum / self._count * self._stretch)]


class History:
    """Follows the file as it grows."""

    def __init__(self, run: Path) -> None:
        self._file = MetricsFile(run)
        self._forget()

    def _forget(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.last: Record = {}
        self.last_evaluated: Record = {}
        self.last_partial: Record = {}
        self.up_bytes = self.down_bytes = self.updates = self.unreadable = 0
        self.seconds = 0.0
        """Running time: what passed while no server ran is left out."""
        self.carrier_bytes = 0.0
        self._opened = 0.0
        self._steps: deque[float] = deque(maxlen=PACE_ROUNDS)
        self._offset, self._last_line = 0, b""

    @property
    def pace(self) -> float | None:
        """Seconds from one round to the next, of late."""
        return sum(self._steps) / len(self._steps) if self._steps else self.last.get("seconds")

    def refresh(self, resumed_after: Container[int] = (), every: float = 0) -> None:
        """Read the lines that are new, or all of them if the file has been rewritten."""
        lines = self._file.lines(self._offset - len(self._last_line))
        if self._last_line and next(lines, (b"",))[0] != self._last_line:
            self._forget()
            lines = self._file.lines()
        for line, record in lines:
            self._offset, self._last_line = self._offset + len(line), line
            try:
                self._add(record or {}, resumed_after, every)
            except (ValueError, KeyError, TypeError, AttributeError):
                self.unreadable += 1

    def _add(self, record: Record, resumed_after: Container[int], every: float) -> None:
        round, time, seconds = int(record["round"]), record["time"] + 0.0, record["seconds"] + 0.0
        up, down = int(record["up_bytes"]), int(record["down_bytes"])
        values = {TRAIN_LOSS: record["train_loss"]} | named_metrics(record)
        finite = [(name, v) for name, v in values.items() if v is not None and math.isfinite(v)]
        devices, planned = max(1, record["devices"]), record.get("planned_seconds", 0) + 0.0
        unpaced = RoundCost(up // devices, down // devices).total(HELD)
        self.carrier_bytes = record.get("carrier_bytes", self.carrier_bytes + unpaced) + 0.0
        self.updates += record["devices"]
        self.up_bytes += up
        self.down_bytes += down
        if last := self.last:
            step = max(0.0, time - last["time"])
            if last["round"] in resumed_after:
                step = min(step, max(last["seconds"], every))
            self._opened += step
            # A first round also pays for loading the data, so it says little about the rest.
            if last["round"] - 1 not in resumed_after:
                self._steps.append(step)
        self.seconds = max(self.seconds, self._opened + seconds)
        self.last = record
        if record.get("metrics"):
            self.last_evaluated = record
            if partial_metrics(record):
                self.last_partial = record
        for name, value in finite:
            so_far = round, self.seconds, self.up_bytes + self.down_bytes
            point = Point(*so_far, value, planned or self.seconds, self.carrier_bytes)
            if curve := self.curves.get(name):
                curve.add(point)
            elif len(self.curves) < MOST_CURVES:  # Devices choose the names of their metrics.
                self.curves[name] = Curve(point)
