"""A run's status, put together from its journal and its metrics."""

import time
from pathlib import Path
from typing import Any, TypedDict

from flare_common.console.units import parse_duration, parse_size
from flare_common.errors import FlareError, TransientError
from flare_common.protocol.carrier import MONTH
from flare_server.status.census import Headcount
from flare_server.status.devices import TROUBLES, Circumstances, DeviceStatus
from flare_server.status.history import PARTIAL, History, partial_metrics
from flare_server.status.liveness import is_live
from flare_server.status.trend import Trend, leading_metric, learnt_nothing, trend
from flare_server.storage.facts import Facts
from flare_server.storage.journal import journal_path, reading_journal

FORMAT = 1
DENSE_BYTES_PER_WEIGHT = 4
SHORTEST_STALL = 120.0
STALL_FACTOR = 5
ALL_EMPTY = (
    "The model has learnt nothing: every update was empty. The learning rate may be 0, or the "
    "optimiser may not hold the weights that the loss depends on."
)
NO_BETTER = "The model has learnt nothing: it is no better than when the run began. "
CAUSES = (
    "The learning rate may be far too low or too high (--set lr=…), or the labels may not "
    "belong to the inputs."
)
ALREADY_TRAINED = "The model from --init may have nothing left to learn from this data."


class Coverage(TypedDict):
    """How much of the fleet the devices' metrics rest on."""

    devices: int
    of: int
    examples: int


class Learning(TypedDict):
    """How the leading metric has moved."""

    trend: Trend
    metric: str | None
    first: float | None
    first_round: int | None
    latest: float | None
    latest_round: int | None
    partial: Coverage | None
    nothing_learnt: str


class Traffic(TypedDict):
    """The run's payload so far."""

    up_bytes: int
    down_bytes: int
    dense_bytes: int
    updates: int


class PlanUse(TypedDict):
    """The plan, and the pace that it allows just now."""

    bytes: int
    every: float
    most_used: int | None
    estimated: bool


class Privacy(TypedDict):
    """The guarantee so far, and the most that the run may spend."""

    epsilon: float
    limit: float
    delta: float
    unit: str


class Status(TypedDict):
    """What `flare-server status --json` prints. docs/reference/status.md describes each key."""

    format: int
    name: str
    task: str
    state: str
    live: bool
    cause: str
    notice: str
    as_of: float
    round: int
    rounds: int | None
    last_round_at: float | None
    seconds: float
    seconds_per_round: float | None
    seconds_left: float | None
    train_loss: float | None
    metrics: dict[str, float | None]
    coverage: Coverage | None
    partial_metrics: list[str]
    learning: Learning
    traffic: Traffic
    plan: PlanUse | None
    planned_seconds: float | None
    privacy: Privacy | None
    trained_weights: int
    settings: dict[str, Any]
    unreadable_lines: int
    in_trouble: int
    device_states: dict[str, int]
    device_errors: int
    other_tasks: int
    devices: list[DeviceStatus]
    gateways: list[dict[str, Any]]


class RunReader:
    """Reading again costs only the rounds that are new."""

    def __init__(self, folder: Path, *, all_devices: bool = False) -> None:
        self.folder, self._all_devices = folder, all_devices
        self.history = History(folder)

    def read(self, now: float | None = None) -> Status:
        try:
            return self._read(time.time() if now is None else now)
        except OSError as error:
            raise FlareError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _read(self, now: float) -> Status:
        if not journal_path(self.folder).is_file():
            raise FlareError(f"{self.folder} holds no run. Name the folder that --run was given.")
        # Asked first: a server that ends after this has written its last state by then.
        live = is_live(self.folder)
        with reading_journal(journal_path(self.folder)) as journal:
            fleet = Headcount(journal, journal_path(self.folder), self._all_devices)
            return self._status(journal.facts, fleet, live, now)

    def _status(self, facts: Facts, fleet: Headcount, live: bool, now: float) -> Status:
        if not facts.settings:
            raise TransientError(f"The run in {self.folder} has not begun. See its server's log.")
        settings, history = facts.settings, self.history
        every, rounds = parse_duration(settings["every"]), settings["rounds"]
        given_every, wait = every, facts.schedule.wait
        every = every if wait is None else wait
        history.refresh(set(facts.resumed_after), every)
        last, pace = history.last, history.pace
        round = last.get("round", 0)
        last_round_at = last["time"] + last["seconds"] if last else None
        state: str = facts.state
        if state in ("waiting", "running") and not live:
            state = "interrupted"
        live = live and state in ("waiting", "running")
        if live and facts.paused:
            state = "paused"
        # After the last round, a slow device may take long to fetch the final model.
        if state == "running" and last_round_at and round != rounds:
            patience = max(SHORTEST_STALL, STALL_FACTOR * (pace or 0), 2 * every)
            state = "stalled" if now - last_round_at > patience else state
        if not live:
            now = max(last_round_at or 0, fleet.last_contact) or now
        plan, planned = (
            settings["plan"] and parse_size(settings["plan"]),
            last.get("planned_seconds"),
        )
        simulated = wait == 0
        estimate = (
            int(history.carrier_bytes * min(1, MONTH / planned)) if simulated and planned else None
        )
        complete, sample = state == "complete", settings["sample"]
        census = fleet.take(
            Circumstances(round, now, complete, every, sample, live, plan, estimate)
        )
        use = PlanUse(
            bytes=plan,
            every=last.get("every", given_every),
            most_used=census.most_plan_bytes or None,
            estimated=simulated,
        )
        known_end = state == "running" and rounds and pace is not None
        weights = facts.trained_weights
        return Status(
            format=FORMAT,
            name=self.folder.resolve().name,
            task=facts.task,
            state=state,
            live=live,
            cause=facts.cause if state == "diverged" else "",
            notice=facts.notice if live or state == "complete" else "",
            as_of=now,
            round=round,
            rounds=rounds,
            last_round_at=last_round_at,
            seconds=history.seconds,
            seconds_per_round=pace,
            seconds_left=max(0, rounds - round) * max(pace or 0, every) if known_end else None,
            train_loss=last.get("train_loss"),
            metrics=history.last_evaluated.get("metrics", {}),
            coverage=history.last_evaluated.get("coverage"),
            partial_metrics=partial_metrics(history.last_evaluated),
            learning=_learning(history, facts),
            traffic=Traffic(
                up_bytes=history.up_bytes,
                down_bytes=history.down_bytes,
                dense_bytes=2 * DENSE_BYTES_PER_WEIGHT * weights * history.updates,
                updates=history.updates,
            ),
            plan=use if plan else None,
            planned_seconds=planned,
            privacy=_privacy(last, settings),
            trained_weights=weights,
            settings=settings,
            unreadable_lines=history.unreadable,
            in_trouble=sum(census.states.get(state, 0) for state in TROUBLES),
            device_states=census.states,
            device_errors=census.errors,
            other_tasks=census.other_tasks,
            devices=census.listed,
            gateways=facts.gateways if live else [],
        )


def _privacy(last: dict[str, Any], settings: dict[str, Any]) -> Privacy | None:
    if (limit := settings["epsilon"]) is None:
        return None
    spent, unit = last.get("epsilon", 0.0), settings["privacy_unit"]
    return Privacy(epsilon=spent, limit=limit, delta=settings["delta"], unit=unit)


def _learning(history: History, facts: Facts) -> Learning:
    best = facts.settings.get("best") or ""
    name = leading_metric(history.curves, best)
    curve = history.curves[name] if name else None
    empty = bool(history.last) and not facts.peak_norm
    partial = name is not None and name.endswith(PARTIAL)
    cause = ""
    if empty:
        cause = ALL_EMPTY
    elif learnt_nothing(history.curves, best):
        cause = NO_BETTER + (ALREADY_TRAINED if facts.settings["init"] else CAUSES)
    return Learning(
        trend="not improving" if empty else trend(history.curves, best),
        metric=name and name.removesuffix(PARTIAL),
        first=curve.first.value if curve else None,
        first_round=curve.first.round if curve else None,
        latest=curve.latest.value if curve else None,
        latest_round=curve.latest.round if curve else None,
        partial=history.last_partial["coverage"] if partial else None,
        nothing_learnt=cause,
    )
