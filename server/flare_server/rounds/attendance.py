"""Who belongs to the fleet of late, and pausing while most of them are away.

Rounds that go on without them would use up the run, and fit the model to the few who are left.
"""

import logging
import math
from collections.abc import Callable
from statistics import median

from flare_common.console.progress import format_duration
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

ROUNDS_KEPT = 100
FEWEST_ROUNDS = 3
NOISE = 4.5
"""Three standard deviations, in median deviations. A fleet that comes and goes is no collapse."""
SHORTEST_ABSENCE = 600.0
ABSENT_INTERVALS = 10
STRAGGLER_GRACE = 30.0
"""Once half are back, the rest get this long. Quick rounds could end the run in less."""


class Attendance:
    """Compares each round's attendance with that of the rounds before it."""

    def __init__(self, run: Run, clock: Callable[[], float]) -> None:
        self._run, self._facts, self._clock = run, run.journal.facts, clock
        self._began = clock()
        self._last_served = run.record.get("time", self._began)
        usual = max(SHORTEST_ABSENCE, ABSENT_INTERVALS * run.settings.every)
        self._limit = usual if run.settings.absence is None else run.settings.absence
        """How long a device may be away before it is taken to have gone."""
        self._pause_ends = math.inf
        self._recovered_at = math.inf
        self._say("")

    def members(self, at_least: float = 0) -> set[DeviceRecord]:
        """Those that have counted, and are neither revoked nor gone for at least so long."""
        since = self._clock() - max(self._limit, at_least)
        if since < self._began:  # The time that no server ran says nothing of them.
            since = min(since, self._last_served - max(self._limit, at_least))
        return {
            device
            for device in self._run.devices.values()
            if device.updates and device.outcome != "revoked"
            if device.last_contact >= since or device.activity != "offline"
        }

    def allows(self, present: int) -> bool:
        """Whether a round may close with this many devices."""
        recent, now = self._facts.attendance, self._clock()
        if len(recent) < FEWEST_ROUNDS or not self._limit:
            return True
        usual = median(recent)
        noise = NOISE * median(abs(count - usual) for count in recent)
        collapsed = present < min(usual / 2, usual - noise)
        if not self._facts.paused:
            if collapsed:
                self._pause_ends, self._recovered_at = now + self._limit, math.inf
                self._say(
                    f"Rounds are paused: {present} of the usual {usual:.0f} devices can train. "
                    f"They go on when the others return, or in {format_duration(self._limit)} "
                    "without them, which --set absence=… changes."
                )
            return not collapsed
        self._recovered_at = math.inf if collapsed else min(self._recovered_at, now)
        if present < usual - noise and now < self.wake_at:
            return False
        log.info("Rounds go on, with %d of the usual %.0f devices.", present, usual)
        if collapsed:
            self.forget()
        self._say("")
        return True

    @property
    def wake_at(self) -> float:
        ends = min(self._pause_ends, self._recovered_at + STRAGGLER_GRACE)
        return ends if self._facts.paused else math.inf

    def note(self, present: int) -> None:
        self._facts.attendance = [*self._facts.attendance[1 - ROUNDS_KEPT :], present]

    def forget(self) -> None:
        """The fleet has changed for good, so its past says nothing."""
        self._facts.attendance = []
        self._say("")

    def _say(self, notice: str) -> None:
        self._facts.notice, self._facts.paused = notice, bool(notice)
        if notice:
            log.warning("%s", notice)
