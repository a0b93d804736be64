"""When to dial again and how to spend a rest. No sockets and no clock."""

import logging
import math
import random
from enum import Enum, auto

from flare_common.protocol.link import Timing

log = logging.getLogger(__name__)

_FIRST_DELAY = 0.25
_USUAL_CEILING = 20
_LONGEST_DELAY = 1800
_CHEAP_ATTEMPT_BYTES = 1000
_HEARTBEATS_PER_DIAL = 6
_SHARE_OF_IDLE_LIMIT = 0.8
_FIRST_MEMORY, _LONGEST_MEMORY = 8, 512


class Backoff:
    """Quick while a server restarts; slow when attempts cost bytes or it stays away for hours."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._delay = _FIRST_DELAY
        self._waited = 0.0

    def after(self, cost: int, affordable: float = 0) -> float:
        """Seconds to wait after a failed attempt. A plan pays for one in `affordable` seconds."""
        ceiling = min(max(_USUAL_CEILING, self._waited / 180), _LONGEST_DELAY / 3)
        ceiling *= max(1, cost / _CHEAP_ATTEMPT_BYTES) ** 2
        self._delay = min(self._delay * 1.5, max(min(ceiling, _LONGEST_DELAY), 2 * affordable))
        delay = self._delay * random.uniform(0.5, 1)
        self._waited += delay
        return delay

    def slowly(self, least: float, affordable: float = 0) -> float:
        """Seconds to wait when it will take a person to change the outcome."""
        self._delay = min(max(self._delay * 1.5, 2 * least), max(_LONGEST_DELAY, 2 * affordable))
        return self._delay * random.uniform(0.5, 1)


class Rest(Enum):
    """How a device spends the time in which the server will ask nothing."""

    BEAT = auto()
    """Go on with heartbeats."""
    CHECK = auto()
    """Stay connected in silence, and send one heartbeat shortly before the rest ends."""
    HOLD = auto()
    """The same, but the path has held this long before: send it only if the server is late."""
    LEAVE = auto()
    """Disconnect, and dial again shortly before the rest ends."""


class Route:
    """What a device has learnt about how long its path keeps a silent connection."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self.heartbeat = timing.heartbeat
        self.rest_ends = 0.0
        """When the last rest is over, which a new stream is not told again."""
        self._closed_after = math.inf
        self._heartbeats_lost = 0
        self._held = 0.0
        self._dropped = math.inf
        self._rests_since_drop = 0
        self._memory = _FIRST_MEMORY
        self._missed_a_round = False

    def plan(self, seconds: float) -> Rest:
        if seconds < 2 * self._timing.lead:
            return Rest.BEAT
        self._rests_since_drop += 1
        if self._dropped < math.inf and self._rests_since_drop > self._memory:
            # It may have been a passing outage. Finding out costs bytes, so ask ever less often.
            self._dropped = math.inf
            self._memory = min(4 * self._memory, _LONGEST_MEMORY)
        if seconds < 0.9 * self._dropped:
            if seconds > 1.1 * self._held + self._timing.lead:
                return Rest.CHECK
            self._memory = _FIRST_MEMORY
            return Rest.CHECK if self._missed_a_round else Rest.HOLD
        return Rest.BEAT if self.heartbeats_pay(seconds) else Rest.LEAVE

    def heartbeats_pay(self, seconds: float) -> bool:
        """Whether they keep the connection for this long, at less cost than dialling again."""
        keep = self.heartbeat < 0.9 * self._dropped
        return keep and seconds < max(_HEARTBEATS_PER_DIAL * self.heartbeat, 2 * self._timing.lead)

    def held(self, silence: float) -> None:
        self._held = max(self._held, silence)
        if silence > 1.1 * self._closed_after:  # So it was not for its silence that it was closed.
            if self.heartbeat <= _SHARE_OF_IDLE_LIMIT * 1.1 * self._closed_after:
                self.heartbeat = self._timing.heartbeat
            self._closed_after = math.inf
        if silence > 0.9 * self.heartbeat:
            self._heartbeats_lost = 0

    def heartbeat_lost(self) -> None:
        """Once is an outage. Twice running is a path that forgets sooner than we beat."""
        self._heartbeats_lost += 1
        if self._heartbeats_lost == 2:
            self._heartbeats_lost = 0
            shortest = min(self.heartbeat, self._timing.heartbeat / 8)
            self.heartbeat = max(self.heartbeat / 2, shortest)

    def closed(self, silence: float, longest_held: float) -> bool:
        """Note a close that was not the gateway's. Return whether silence is known as its cause.

        Once may be a restart. Twice after the same silence is a proxy's limit on idleness.
        """
        if silence < max(self._timing.probe / 2, longest_held):
            return False
        before, self._closed_after = self._closed_after, silence
        if not math.isclose(silence, before, rel_tol=0.1):
            return False
        self._dropped = min(self._dropped, silence)
        if (heartbeat := _SHARE_OF_IDLE_LIMIT * min(silence, before)) < 0.9 * self.heartbeat:
            log.warning(
                "Something on the way closes connections after %.3g s of silence, so this device "
                "now sends a heartbeat every %.3g s. A longer timeout there would save traffic.",
                silence,
                heartbeat,
            )
        self.heartbeat = min(self.heartbeat, heartbeat)
        return True

    def dropped(self, silence: float, rest: Rest) -> None:
        if silence >= self._timing.lead:
            self._dropped = min(self._dropped, silence)
            self._held = 0
            self._rests_since_drop = 0
            self._missed_a_round |= rest is Rest.HOLD
