"""Choosing the settings that the user has left open, from the plan, the pace and the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from flare_common.algorithms import find_algorithm
from flare_common.console.progress import format_duration
from flare_common.console.units import format_size
from flare_common.errors import FlareError
from flare_common.model.layout import Layout
from flare_common.protocol import carrier
from flare_common.protocol.buffers import usual_bytes
from flare_common.protocol.carrier import MONTH
from flare_common.settings import MIN_BUDGET, Settings
from flare_server.planning.costs import SHORTEST_PACE, Means, RoundCost, joining, pace_for

UPLINK = 1_000
"""With less, the path's overhead takes much of the plan. With more, rounds are too few."""
FEWEST_ROUNDS = 60
"""In a month. Budgets shrink to allow as many, but no further than to their defaults."""
LONGEST_PACE = MONTH / 4
EVALUATION_SHARE = 0.1
SCORES_BYTES = 100
"""A device's figures, with no scorers' states."""

SHORTEST_IDLE = 1.0
"""A quicker pace leaves no time to fill."""
STEPS, STEPS_WITH_ROOM, ROOMY_UPLINK = 32, 64, 1_000
EPOCHS = 2.0
TRAINING_SHARE = 2 / 3
"""Of the time that a round is sure to wait."""
LONGEST_GRACE = 300.0


class Needs(NamedTuple):
    """What a task costs a device beside its rounds."""

    first_download: int = 0
    """Payload, before its first round."""
    validates: bool = False


@dataclass(frozen=True)
class Choice:
    """A run's settings with nothing left open, and under a plan what they cost."""

    settings: Settings
    cost: RoundCost | None = None
    joining: int = 0
    """Carrier bytes before a device's first round."""
    sets_pace: bool = False
    """The user has not, so it follows what rounds turn out to cost."""

    def month(self, overhead: int) -> float:
        assert self.cost
        return self.joining + MONTH / self.settings.every * self.cost.total(overhead)

    def the_sum(self, overhead: int) -> str:
        assert self.cost
        rounds = MONTH / self.settings.every
        return (
            f"{format_size(self.joining)} to join + {rounds:,.0f} rounds × "
            f"{format_size(self.cost.total(overhead))} = {format_size(self.month(overhead))}"
        )

    def describe(self) -> list[str]:
        s = self.settings
        work = f"{'up to ' if s.most_epochs or s.train_for else ''}{s.steps} steps"
        pace = f"a round every {format_duration(s.every)} with {work}"
        if not (self.cost and s.plan):
            return [f"The pace is {pace}."] if s.every and s.most_epochs else []
        dearest = carrier.dearest_overhead(s.every)
        evaluated = "every round" if s.eval_every == 1 else f"every {s.eval_every} rounds"
        lines = [
            f"For a plan of {format_size(s.plan)}: {pace}, {format_size(self.cost.up)} up and "
            f"{format_size(self.cost.down)} down, evaluated {evaluated}.",
            f"The first 30 days cost a device {self.the_sum(dearest)} on the dearest path.",
        ]
        if self.sets_pace:
            lines.append("The pace will follow what the devices' rounds turn out to cost.")
        elif self.month(dearest) > s.plan:
            lines.append("That is over the plan, so devices on such a path will sit out rounds.")
        return lines


def grace_at(every: float) -> float:
    """Time between paced rounds is free, so a round waits this long for any device."""
    return min(every / 2, LONGEST_GRACE)


def choose(given: Settings, layout: Layout, needs: Needs, *, timed: bool = True) -> Choice:
    """Keeps whatever `given` sets. Unless `timed`, no device is to stop by the clock."""
    choice = _within_plan(given, layout, needs) if given.plan else Choice(_filled(given, layout))
    settings = choice.settings
    work = _local_work(settings) if "steps" not in given.model_fields_set else {}
    settings = settings.model_copy(update=work if timed else work | {"train_for": None})
    return Choice(settings, choice.cost, choice.joining, choice.sets_pace)


def _local_work(settings: Settings) -> dict[str, Any]:
    if settings.every < SHORTEST_IDLE or settings.app or settings.protects_examples:
        return {}
    wait = settings.deadline or grace_at(settings.every)
    return {
        "steps": STEPS_WITH_ROOM if (settings.uplink or 0) >= ROOMY_UPLINK else STEPS,
        "most_epochs": settings.most_epochs or EPOCHS,
        "train_for": settings.train_for or round(TRAINING_SHARE * min(wait, settings.every), 3),
    }


def _within_plan(given: Settings, layout: Layout, needs: Needs) -> Choice:
    assert given.plan
    plan, to_join = given.plan, joining(needs.first_download)
    daily = carrier.daily_bytes(plan, carrier.carried(needs.first_download))
    usual = _filled(given.model_copy(update={"uplink": None}), layout).uplink
    assert usual

    def trial(uplink: int) -> Choice:
        """With this uplink, unless the user has set one."""
        keeps = given.uplink or given.density is not None
        settings = _filled(given if keeps else given.model_copy(update={"uplink": uplink}), layout)
        cost, eval_every = _cost_of(settings, layout, needs)
        means = Means(max(daily, 1), carrier.dearest_overhead(math.inf))
        every = given.every or pace_for([means], cost)
        settings = settings.model_copy(update={"every": every, "eval_every": eval_every})
        return Choice(settings, cost, to_join, sets_pace=not given.every)

    def filling(every: float, overhead: int) -> int:
        """The largest uplink that fits that pace, short of one that holds the whole model."""

        def fits(uplink: int) -> bool:
            cost = trial(uplink).cost
            return cost is not None and cost.total(overhead) <= daily * every / carrier.DAY

        return _largest(fits, MIN_BUDGET, max(usual, 4 * layout.size))

    if given.every:
        dearest = carrier.dearest_overhead(given.every)
        least = min(usual, filling(given.every, carrier.HELD))
        choice = trial(max(least, filling(given.every, dearest)))
        if choice.month(carrier.HELD) > plan:
            raise _too_small(plan, choice.the_sum(carrier.HELD), needs, "a longer --every")
        return choice
    dearest = carrier.dearest_overhead(math.inf)
    wanted = max(usual, min(UPLINK, filling(MONTH / FEWEST_ROUNDS, dearest)))
    choice = trial(max(wanted, filling(SHORTEST_PACE, dearest)))
    if choice.settings.every > LONGEST_PACE:
        slowest = choice.settings.model_copy(update={"every": LONGEST_PACE})
        the_sum = Choice(slowest, choice.cost, to_join).the_sum(dearest)
        raise _too_small(plan, the_sum, needs, "smaller budgets")
    return choice


def _filled(settings: Settings, layout: Layout) -> Settings:
    return settings.for_model(layout.size, len(layout.trained))


def _cost_of(settings: Settings, layout: Layout, needs: Needs) -> tuple[RoundCost, int]:
    """With the rounds between evaluations, which keep those to a small share of the traffic."""
    up = find_algorithm(settings.algorithm).compressor(layout, settings).limit
    assert settings.uplink
    assert settings.downlink
    # An algorithm that the uplink does not cap has no cap on its deltas either.
    cost = RoundCost(up, settings.downlink if up <= settings.uplink else max(up, settings.downlink))
    evaluation = _evaluation_bytes(layout, needs.validates)
    share = EVALUATION_SHARE * cost.total(carrier.HELD)
    rounds = settings.eval_every or max(1, math.ceil(evaluation / share))
    return cost._replace(evaluation=evaluation / rounds), rounds


def _evaluation_bytes(layout: Layout, validates: bool) -> int:
    buffers = usual_bytes(layout)
    measuring = carrier.message(buffers) + carrier.message(0) if buffers else 0
    scoring = carrier.message(buffers) + carrier.message(SCORES_BYTES) if validates else 0
    return measuring + scoring


def _largest(fits: Callable[[int], bool], low: int, high: int) -> int:
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def _too_small(plan: int, the_sum: str, needs: Needs, remedy: str) -> FlareError:
    if needs.first_download > plan / 2:
        remedy = f"a smaller first download than {format_size(needs.first_download)}"
    return FlareError(
        f"A plan of {format_size(plan)} is too small: the first 30 days need {the_sum}, and a "
        f"tenth to spare. Give a larger plan, or {remedy}."
    )
