"""Whom a job is put to, and waiting for their answers."""

import random
from collections.abc import Callable, Collection, Iterable

from flare_server.rounds.deadlines import Deadlines
from flare_server.rounds.poll import Phase, Poll, Polls
from flare_server.rounds.sessions import Sessions
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run
from flare_server.transport import Event, Revoked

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
        self.polls = Polls(run)
        self.sessions = Sessions(run, self.polls, clock, tickets)
        self.regulars = expected(d for d in run.devices.values() if d.counted == run.round > 0)
        """Those who answered when last asked to train."""

    def handle(self, event: Event) -> None:
        self.sessions.handle(event)
        if isinstance(event, Revoked) and (device := self.run.devices.get(event.identity)):
            self.run.devices.conclude(device, "revoked")
            self.regulars.discard(device)
            self.polls.excuse(device)

    def candidates(self) -> set[DeviceRecord]:
        """The devices that are ready, and those who may have hung up until this round."""
        ready = set(self.sessions.ready)
        return ready | self.regulars if self.run.settings.every else ready

    def draw(self, size: int, among: Collection[DeviceRecord], attempt: int) -> set[DeviceRecord]:
        devices = sorted(among, key=lambda device: (device.name, device.id))
        draw = random.Random(f"{self.run.settings.seed} {self.run.round} {attempt}")
        return set(draw.sample(devices, min(size, len(devices))))

    def ask(self, poll: Poll) -> Callable[[], float]:
        """Open the poll. Returns what tells its deadline, which first answers may move."""
        sessions, now = self.sessions, self.clock()
        deadlines = Deadlines(self.run.settings, sessions.ready, poll.invited)
        if poll.job != "train":
            sessions.ask_all(poll, deadlines.awaited(now))
            deadline = now + deadlines.for_evaluation()
            return lambda: deadline
        on_their_way = set(filter(sessions.may_come, self.candidates() - sessions.ready.keys()))
        sessions.ask_all(poll, deadlines.awaited(now) | on_their_way)
        return lambda: now + deadlines.for_training(self.polls.seconds)

    def wait(self, poll: Poll, deadline: Callable[[], float]) -> Phase:
        while poll.awaited and self.clock() < (until := deadline()):
            yield until

    def retry_at(self, attempt: int) -> float:
        if self.attempts is not None:
            return self.clock()  # Simulated devices do not mend with time.
        return self.clock() + min(2.0 ** min(attempt - 1, 10), LONGEST_RETRY)
