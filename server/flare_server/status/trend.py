"""Is it learning? A verdict from the curves, which allows for their noise."""

import math
from collections.abc import Mapping
from statistics import mean, median
from typing import Literal

from flare_server.status.history import PARTIAL, TRAIN_LOSS, Curve

Trend = Literal["too early to tell", "improving", "levelled off", "not improving", "getting worse"]

LEADING = ("accuracy", "validation_accuracy", "loss", "validation_loss", TRAIN_LOSS)
FEWEST_EVALUATIONS = 3
FEWEST_ROUNDS = 8
DEVIATIONS = 3.0
LEAST_ACCURACY_CHANGE, CLEAR_ACCURACY_CHANGE = 0.005, 0.04
"""Between the two, a change counts only if it is beyond the curve's noise."""
LEAST_CHANGE = 0.02
"""Of any other metric, as a share of it."""
FIRST_ROUNDS = 3


class Course:
    """A curve's values, turned so that higher is better."""

    def __init__(self, name: str, curve: Curve, best: str) -> None:
        self.name, self.accuracy = name, name.endswith("accuracy")
        rises = self.accuracy or name == best
        self.values = [point.value if rises else -point.value for point in curve.points()]
        self.quarter = max(1, len(self.values) // 4)

    def lately(self) -> int:
        """The last quarter against the one before."""
        return self._direction(self.values[-2 * self.quarter : -self.quarter])

    def overall(self) -> int:
        """Against the first quarter, or the very first values if all was learnt within that."""
        first = min(self.quarter, FIRST_ROUNDS if self.name == TRAIN_LOSS else 1)
        return max(self._direction(self.values[:count]) for count in (first, self.quarter))

    def flat(self) -> bool:
        return max(self.values) - min(self.values) < LEAST_CHANGE / 2 * abs(self.values[0])

    def _direction(self, before: list[float]) -> int:
        """1 if the last quarter is better, -1 if worse, and 0 if noise would explain it."""
        values = self.values
        change = mean(values[-self.quarter :]) - mean(before)
        # Second differences ignore a steady slope. Their median is 1.65 standard deviations.
        triples = zip(values, values[1:], values[2:], strict=False)
        deviation = median(abs(a - 2 * b + c) for a, b, c in triples) / 1.65
        noise = DEVIATIONS * deviation * math.sqrt(1 / len(before) + 1 / self.quarter)
        least = max(noise, LEAST_CHANGE * abs(mean(before)))
        if self.accuracy and max(values) <= 1:
            least = min(max(noise, LEAST_ACCURACY_CHANGE), CLEAR_ACCURACY_CHANGE)
        return 0 if abs(change) <= least else 1 if change > 0 else -1


def leading_metric(curves: Mapping[str, Curve], best: str = "") -> str | None:
    """The curve for the headline. `best` is the setting of that name."""
    for name in _ranked(best):
        if found := [kind for kind in (name, name + PARTIAL) if kind in curves]:
            return max(found, key=lambda kind: curves[kind].latest.round)
    return None


def trend(curves: Mapping[str, Curve], best: str = "") -> Trend:
    if not (courses := _courses(curves, best)):
        return "too early to tell"
    lately = courses[0].lately()
    if learnt_nothing(curves, best):
        worse = min(lately, courses[0].overall()) < 0 and not courses[0].accuracy
        return "getting worse" if worse else "not improving"
    return "improving" if lately > 0 else "getting worse" if lately < 0 else "levelled off"


def learnt_nothing(curves: Mapping[str, Curve], best: str = "") -> bool:
    """Whether there is enough to tell, and no curve ends better than it began."""
    courses = _courses(curves, best)
    # A model that hardly moves can still tip a few points of accuracy.
    if any(course.name in ("loss", "validation_loss") and course.flat() for course in courses):
        courses = [course for course in courses if not course.accuracy]
    return bool(courses) and all(course.overall() <= 0 for course in courses)


def _ranked(best: str) -> list[str]:
    return list(dict.fromkeys([best.removeprefix("-"), *LEADING]))


def _courses(curves: Mapping[str, Curve], best: str) -> list[Course]:
    """Those of full figures that are long enough, and have not ended long ago."""
    last = max((curve.latest.round for curve in curves.values()), default=0)
    current = [n for n in _ranked(best) if n in curves and 2 * curves[n].latest.round >= last]
    return [
        course
        for course in (Course(name, curves[name], best) for name in current)
        if len(course.values)
        >= (FEWEST_ROUNDS if course.name == TRAIN_LOSS else FEWEST_EVALUATIONS)
    ]
