"""Which of a run's evaluations is the best, for keeping, exporting and stopping early."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from flare_common.errors import FlareError, suggestion
from flare_common.learning.figures import BATCH_MEAN, FROM_DEVICES

if TYPE_CHECKING:
    from flare_common.task import Task

USUAL = ("accuracy", "-loss")
NEARLY_AS_WIDE = 0.95
"""In a large fleet someone is always away, and one lucky evaluation must not win for ever."""


class Scored(NamedTuple):
    """A round's figures, and how much of the fleet the devices' figures cover."""

    round: int
    metrics: Mapping[str, float | None]
    coverage: Mapping[str, int]

    def holds(self, name: str) -> bool:
        return name in self.metrics or name + BATCH_MEAN in self.metrics

    def value(self, name: str) -> float | None:
        return self.metrics.get(name, self.metrics.get(name + BATCH_MEAN))

    def from_devices(self, name: str) -> bool:
        if any(key.startswith(FROM_DEVICES) for key in self.metrics):
            return name.startswith(FROM_DEVICES)
        return bool(self.coverage.get("examples"))

    def describe(self, name: str) -> str:
        value, coverage = self.value(name), self.coverage
        text = f"{name if name in self.metrics else name + BATCH_MEAN} {value:.4g}"
        if self.from_devices(name) and coverage and coverage["devices"] < coverage["of"]:
            text += f" on only {coverage['devices']} of {coverage['of']} devices"
        return text


class Ranking:
    """Evaluations in the order of their rounds, judged by one figure."""

    def __init__(self, scored: Sequence[Scored], criteria: Sequence[str]) -> None:
        """The first of `criteria` that is reported decides. One with a minus is better lower."""
        reported = (c for c in criteria or USUAL if any(s.holds(c.lstrip("-")) for s in scored))
        criterion = next(reported, "")
        self.name = criterion.lstrip("-")
        sign = -1 if criterion.startswith("-") else 1
        scored = [s for s in scored if s.holds(self.name)]
        # A fleet grows, so an early 1 of 1 is judged against the newest size.
        fleet = max(scored[-1].coverage.get("of", 1), 1) if scored else 1
        shares = [
            min(s.coverage.get("devices", fleet) / fleet, 1) if s.from_devices(self.name) else 1
            for s in scored
        ]
        least = NEARLY_AS_WIDE * max(shares, default=0)
        self.contenders = [s for s, share in zip(scored, shares, strict=True) if share > least]
        """Those that cover as much of the fleet as any does."""
        self.widest = max(zip(shares, scored, strict=True), default=(0, None))[1]
        """It sets the bar for the contenders. Among equals, the latest."""
        self._merits = [
            -math.inf if (value := s.value(self.name)) is None or broken(s) else sign * value
            for s in self.contenders
        ]

    @property
    def best(self) -> Scored | None:
        """Among equals, the latest."""
        merit, place = max(((m, at) for at, m in enumerate(self._merits)), default=(-math.inf, 0))
        return self.contenders[place] if merit > -math.inf else None

    @property
    def since_a_gain(self) -> int:
        """How many contenders have followed the last that was better than all before it."""
        return len(self._merits) - 1 - self._merits.index(max(self._merits)) if self.best else 0


def criteria_of(task: "Task", best: str | None) -> list[str]:
    if task.personal and task.test_data and task.validation_data and not best:
        # The server's own figures are those of untrained personal tensors.
        return [f"{FROM_DEVICES}accuracy", f"-{FROM_DEVICES}loss"]
    return [best] if best else [*USUAL]


def broken(scored: Scored) -> bool:
    return scored.metrics.get("loss", 0) is None


def check_criterion(best: str | None, names: Collection[str]) -> None:
    """Refuse a `best` that is none of the figures, or to rank with no `best` to go by."""
    known = {name.removesuffix(BATCH_MEAN) for name in names} | {*names}
    if not known:
        raise FlareError(
            "The settings best and patience need figures. Add test_data or validation_data."
        )
    if best is None and not known & {name.lstrip("-") for name in USUAL}:
        raise FlareError(
            f"patience needs a figure to watch, out of: {', '.join(sorted(names))}. "
            "Name it with --set best=NAME, or best=-NAME if lower is better."
        )
    if best and (name := best.lstrip("-")) not in known:
        raise FlareError(
            f"best is '{name}', which the task does not report. {suggestion(name, known)}"
        )
