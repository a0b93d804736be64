"""The time between rounds, which under a plan follows what the devices can afford."""

import logging
import math
from collections.abc import Callable, Iterable
from statistics import median_low

from flare_common.console.progress import format_duration
from flare_common.protocol import carrier
from flare_common.protocol.link import TIMING
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.planning.costs import MOST_ROUNDS_APART, Means, RoundCost, joining, pace_for
from flare_server.rounds.poll import Traffic
from flare_server.storage.metrics_file import Record
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

WORTH_SAYING = 1.2
EARLY = 0.05
"""A device that sits out rounds wakes this share of an interval early, as the pace may move."""
IDLE_SHARE = 0.01
"""Of the plan, for heartbeats while the first round waits for devices."""


class Pace:
    """Sets each round's interval, and says which devices must sit out to stay within the plan."""

    def __init__(self, run: Run) -> None:
        self._run, self._schedule = run, run.journal.facts.schedule
        self._every = self._said = run.settings.every
        self._cost = self._expected_cost()
        self._overhead: float = carrier.dearest_overhead(self._every)
        self._held_back = {device for device in run.devices.values() if device.held_until}

    @property
    def interval(self) -> float:
        """On the link's clock, which benchmarks speed up."""
        return self._every * TIMING.day / carrier.DAY

    def open_round(self, fleet: Callable[[], Iterable[DeviceRecord]]) -> None:
        """Fix the interval from this round to the next, from the last round and the reports."""
        run = self._run
        if not run.settings.plan:
            return
        self._cost = self._expected_cost()
        means = [*map(self._means, fleet())] or [self._means(None)]
        self._overhead = median_low(each.overhead for each in means)
        if run.choice.sets_pace:
            self._every = pace_for(means, self._cost)
        if run.waits:
            self._schedule.wait = self.interval
        if not 1 / WORTH_SAYING < self._every / self._said < WORTH_SAYING:
            log.info("The plan now allows a round every %s.", format_duration(self._every))
            self._said = self._every

    def close_round(self, updates: Iterable[bytes]) -> Record:
        """The round's part of its record. Called as it is committed, so both count or neither."""
        run, schedule = self._run, self._schedule
        if not self._every:
            return {}
        schedule.largest_update = max(map(len, updates))
        schedule.seconds += self._every
        schedule.carrier_bytes = schedule.carrier_bytes or joining(schedule.first_download)
        schedule.carrier_bytes += self._expected_cost(evaluating=False).total(self._overhead)
        return {
            "planned_seconds": round(schedule.seconds, 3),
            "carrier_bytes": round(schedule.carrier_bytes),
        } | ({"every": self._every} if run.settings.plan else {})

    def note_evaluation(self, traffic: Iterable[Traffic]) -> None:
        """Given what it has moved for each device."""
        run, schedule = self._run, self._schedule
        # The round's delta has come with it, and would otherwise have come with the next.
        delta, message = len(run.model.delta), carrier.message
        costs = (message(t.up) + message(max(0, t.down - delta)) for t in traffic if t.up)
        if "carrier_bytes" in run.record and (cost := max(costs, default=0)):
            schedule.evaluation_bytes = cost
            schedule.carrier_bytes += cost
            run.record["carrier_bytes"] = round(schedule.carrier_bytes)

    def hear(self, device: DeviceRecord, usage: wire.Usage) -> None:
        most = 10 * carrier.RECONNECT
        device.plan_bytes, device.daily_bytes = min(usage.spent, 2**62), min(usage.daily, 2**62)
        if usage.HasField("overhead"):
            device.overhead = min(usage.overhead, most)

    def hold_back(self, device: DeviceRecord, next_round: float) -> None:
        """It has done its part of a round. It rests through any more that it cannot afford."""
        if self._run.settings.plan and device.daily_bytes is not None:
            apart = self._means(device).rounds_apart(self._cost, self._every)
            device.held_until = (
                next_round + (apart - 1 - EARLY) * self._run.every if apart > 1 else 0
            )
            if device.held_until:
                self._held_back.add(device)

    def held_back(self, now: float) -> set[DeviceRecord]:
        plan = self._run.settings.plan
        self._held_back = {device for device in self._held_back if plan and device.held_until > now}
        return set(self._held_back)

    @property
    def idle_seconds(self) -> float:
        """For how long devices may be kept ready for the first round."""
        if not (self._run.settings.plan and self._run.waits):
            return math.inf
        return IDLE_SHARE * self._run.settings.plan / carrier.HEARTBEAT * TIMING.heartbeat

    def _expected_cost(self, evaluating: bool = True) -> RoundCost:
        run, schedule = self._run, self._schedule
        cost = run.choice.cost or RoundCost(0, 0)
        if schedule.largest_update:
            cost = cost._replace(up=schedule.largest_update, down=len(run.model.delta))
        if schedule.evaluation_bytes and run.settings.eval_every:
            cost = cost._replace(evaluation=schedule.evaluation_bytes / run.settings.eval_every)
        return cost if evaluating else cost._replace(evaluation=0)

    def _means(self, device: DeviceRecord | None) -> Means:
        """One that has not reported, as no simulated one does, is taken to be on the worst path."""
        plan, schedule = self._run.settings.plan or 0, self._schedule
        steady, overhead = carrier.daily_bytes(plan), carrier.dearest_overhead(self._every)
        if device and device.daily_bytes is not None:
            daily = min(steady, device.daily_bytes)
            overhead = overhead if device.overhead is None else device.overhead
        else:
            first_month = schedule.seconds < carrier.MONTH
            daily = carrier.daily_bytes(
                plan, first_month * carrier.carried(schedule.first_download)
            )
        return Means(max(daily, steady / MOST_ROUNDS_APART), overhead)
