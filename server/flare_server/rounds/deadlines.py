"""Whom a round waits for, and for how long."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low

from flare_server.planning.choice import grace_at
from flare_server.rounds.sessions import Session
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run

SLACK = 3.0
"""A device may take this many times as long as the typical one."""
EVALUATION_SLACK = 30.0
SHORTEST_DEADLINE = 10.0
BLIND_DEADLINE = 120.0


class Deadlines:
    """What the devices' recent times say about one poll."""

    def __init__(
        self, run: Run, ready: Mapping[DeviceRecord, Session], invited: set[DeviceRecord] | None
    ) -> None:
        self._fixed = run.settings.deadline
        self.asked = ready if invited is None else {d: ready[d] for d in invited if d in ready}
        self._asked_at_first = len(self.asked)
        self._grace = grace_at(run.settings.every)
        times = _last_times(self.asked.values()) or _last_times(
            ready[device] for device in run.devices.recent(run.round) if device in ready
        )
        self._typical = median_low(times) if times else None

    def awaited(self, now: float) -> set[DeviceRecord]:
        blind = self._fixed is None and self._typical is None
        return self.not_overdue(now, math.inf if blind else self.for_training())

    def not_overdue(self, now: float, deadline: float) -> set[DeviceRecord]:
        return {d for d, s in self.asked.items() if not (s.busy and now - s.asked_at >= deadline)}

    def late(self) -> set[DeviceRecord]:
        """Those who have missed the deadline three times running, so are no longer waited for."""
        deadline = self.for_training()
        return {device for device, session in self.asked.items() if session.always_over(deadline)}

    def for_evaluation(self) -> float:
        """Evaluating may read all of a device's data, and a whole figure needs the slowest too."""
        # The journal's times, which outlast a restart of the server or of a link.
        times = [device.seconds for device in self.asked] or [0.0]
        typical = EVALUATION_SLACK * median_low(times)
        return max(BLIND_DEADLINE, self._fixed or 0, typical, SLACK * max(times))

    def for_training(self, so_far: Sequence[float] = ()) -> float:
        """Seconds from the round's opening. With no history, its own sorted times tell."""
        if self._fixed is not None:
            return self._fixed
        if self._typical is not None:
            return max(SHORTEST_DEADLINE, self._grace, SLACK * self._typical)
        half = so_far and 2 * len(so_far) >= self._asked_at_first
        median = so_far[(len(so_far) - 1) // 2] if so_far else 0
        return max(SHORTEST_DEADLINE if half else BLIND_DEADLINE, self._grace, SLACK * median)


def _last_times(sessions: Iterable[Session]) -> list[float]:
    return [session.recent[-1] for session in sessions if session.recent]
