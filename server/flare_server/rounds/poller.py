"""Whom a job is put to, and waiting for their answers."""

import logging
import math
import random
from collections.abc import Callable, Collection, Iterable, Sequence

from flare_common.console.progress import format_duration
from flare_server.rounds.attendance import Attendance
from flare_server.rounds.candidates import Candidates, Place, place_of
from flare_server.rounds.deadlines import Deadlines
from flare_server.rounds.pace import Pace
from flare_server.rounds.poll import Phase, Poll, Polls
from flare_server.rounds.sessions import Sessions
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run
from flare_server.transport import Event, Revoked

log = logging.getLogger(__name__)

LONGEST_RETRY = 60.0


def expected(devices: Iterable[DeviceRecord]) -> set[DeviceRecord]:
    """Those worth waiting for."""
    return {device for device in devices if device.outcome != "revoked"}


class Poller:
    """The fleet, as the phases of a run use it."""

    def __init__(
        self, run: Run, clock: Callable[[], float], tickets: random.Random, attempts: int | None
    ) -> None:
        self.run = run
        self.clock = clock
        self.began = clock()
        self.attempts = attempts
        self.attendance = Attendance(run, clock)
        self.polls = Polls(run)
        self.pace = Pace(run)
        self._candidates = Candidates(self._is_candidate)
        self.sessions = Sessions(
            run, self.polls, self.pace, clock, tickets, self._candidates.recheck
        )
        self.regulars = expected(d for d in run.devices.values() if d.counted == run.round > 0)
        """Those who answered when last asked to train."""
        for device in self.regulars:
            self._candidates.recheck(device)

    def handle(self, event: Event) -> None:
        self.sessions.handle(event)
        if isinstance(event, Revoked) and (device := self.run.devices.get(event.identity)):
            if device.outcome != "revoked":
                self.attendance.forget()
            self.run.devices.conclude(device, "revoked")
            self.regulars.discard(device)
            self._candidates.recheck(device)
            self.polls.excuse(device)

    def candidates(self) -> set[DeviceRecord]:
        """The devices that are ready, and those who may have hung up until this round."""
        ready = set(self.sessions.ready)
        return ready | self.regulars if self.run.settings.every else ready

    def sample(self, attempt: int) -> set[DeviceRecord] | None:
        """Whom a round invites. None means whoever is there or comes."""
        settings = self.run.settings
        if settings.sample == 1 or not (among := self._candidates.in_order()):
            return None
        size = max(math.ceil(settings.sample * len(among)), settings.min_updates)
        return self._draw(size, among, attempt)

    def draw(self, size: int, among: Collection[DeviceRecord], attempt: int) -> set[DeviceRecord]:
        return self._draw(size, sorted(map(place_of, among)), attempt)

    def renew_regulars(self, poll: Poll) -> None:
        """Of those whom a round has asked, only those who answered stay."""
        answered = expected(poll.answers.keys() | self.polls.arrivals.keys())
        asked = self.regulars & poll.invited if poll.invited else self.regulars
        missing, new = asked - poll.held_back - answered, answered - self.regulars
        self.regulars -= missing
        self.regulars |= new
        for device in missing | new:
            self._candidates.recheck(device)

    def ask(self, poll: Poll) -> Callable[[], float]:
        """Open the poll. Returns what tells its deadline, which first answers may move."""
        sessions, now = self.sessions, self.clock()
        poll.held_back = self.pace.held_back(now)
        deadlines = Deadlines(self.run, sessions.ready, poll.invited)
        if poll.job != "train":
            patience = deadlines.for_evaluation()
            sessions.ask_all(poll, deadlines.not_overdue(now, patience))
            return lambda: now + patience
        drawn = self.regulars if poll.invited is None else poll.invited
        away = filter(self._is_candidate, drawn.difference(sessions.ready))
        on_their_way = set(filter(sessions.may_come, away))
        awaited, late = deadlines.awaited(now), deadlines.late()
        for device in late:
            if not device.late:
                log.warning(
                    "Device %s takes %s a round, so it counts in few of them and the model may "
                    "not fit its data. To wait for it, resume with --set deadline=%.0fs.",
                    device.name,
                    format_duration(device.seconds),
                    2 * device.seconds + 1,
                )
        for device in deadlines.asked:
            device.late = device in late
        sessions.ask_all(poll, awaited - late | on_their_way)
        all_asked = max(now, sessions.spread.last_due)
        return lambda: all_asked + deadlines.for_training(self.polls.seconds)

    def present(self, poll: Poll) -> int:
        """How many devices have sent an update, or were there and not asked for one."""
        there = poll.held_back | self.polls.arrivals.keys()
        if poll.invited is None:
            return len(there)
        set_apart = sum(map(self._is_candidate, poll.invited | there))
        return len(self._candidates.in_order()) - set_apart + len(there)

    def wait(self, poll: Poll, deadline: Callable[[], float]) -> Phase:
        while poll.awaited and self.clock() < (until := deadline()):
            yield until

    def retry_at(self, attempt: int) -> float:
        if self.attempts is not None:
            return self.clock()  # Simulated devices do not mend with time.
        return self.clock() + min(2.0 ** min(attempt - 1, 10), LONGEST_RETRY)

    def _is_candidate(self, device: DeviceRecord) -> bool:
        paced = bool(self.run.settings.every)
        return device in self.sessions.ready or (paced and device in self.regulars)

    def _draw(self, size: int, among: Sequence[Place], attempt: int) -> set[DeviceRecord]:
        draw = random.Random(f"{self.run.settings.seed} {self.run.round} {attempt}")
        return {device for *_, device in draw.sample(among, min(size, len(among)))}
