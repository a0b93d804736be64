"""Putting a job to the fleet, and waiting for the answers."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator

from flare_server.rounds.answers import Answers, Job, Poll
from flare_server.rounds.deadlines import Pace
from flare_server.rounds.sessions import Sessions
from flare_server.storage.journal import DeviceRecord
from flare_server.storage.run import Run
from flare_server.transport import Event, Revoked

LONGEST_RETRY = 60.0

Phase = Iterator[float]
"""A part of the run, which yields the time by which it wants to look again."""


def expected(devices: Iterable[DeviceRecord]) -> set[DeviceRecord]:
    """Those worth waiting for."""
    return {device for device in devices if device.state != "revoked"}


class Poller:
    def __init__(
        self, run: Run, clock: Callable[[], float], tickets: random.Random, attempts: int | None
    ) -> None:
        self.run = run
        self.clock = clock
        self.began = clock()
        self.attempts = attempts
        self.answers = Answers(run)
        self.sessions = Sessions(run, self.answers, clock, tickets)
        self.regulars = expected(d for d in run.devices.values() if d.counted == run.round > 0)
        """Those who answered when last asked to train."""

    def handle(self, event: Event) -> None:
        self.sessions.handle(event)
        if isinstance(event, Revoked) and (device := self.run.devices.get(event.identity)):
            self.run.mark(device, "revoked")
            self.regulars.discard(device)
            if poll := self.answers.poll:
                poll.awaited.discard(device)

    def candidates(self) -> set[DeviceRecord]:
        """The devices that are ready, and those who may have hung up until this round."""
        ready = set(self.sessions.ready)
        return ready | self.regulars if self.run.settings.every else ready

    def draw(self, size: int, among: Collection[DeviceRecord], attempt: int) -> set[DeviceRecord]:
        devices = sorted(among, key=lambda device: (device.name, device.id))
        draw = random.Random(f"{self.run.settings.seed} {self.run.round} {attempt}")
        return set(draw.sample(devices, min(size, len(devices))))

    def open(
        self, job: Job, invited: set[DeviceRecord] | None, quiet_until: float = 0, limit: int = 0
    ) -> tuple[Poll, Callable[[], float]]:
        """Ask. Returns the poll, and what tells its deadline, which first answers may move."""
        sessions, now = self.sessions, self.clock()
        pace = Pace(self.run.settings, sessions.ready, invited)
        poll = Poll(job, self.run.round, pace.awaited(now), invited, quiet_until, limit)
        sessions.open(poll)
        if job != "train":
            deadline = now + pace.evaluation_deadline()
            return poll, lambda: deadline
        for device in self.candidates() - sessions.ready.keys():
            session = sessions.by_device.get(device)
            on_its_way = session is None or not (session.catch_up or session.parked)
            if on_its_way and self.answers.wanted_from(device):
                poll.awaited.add(device)
        poll.awaited -= self.answers.arrivals.keys()
        return poll, lambda: now + pace.deadline(self.answers.seconds)

    def wait(self, poll: Poll, deadline: Callable[[], float]) -> Phase:
        while poll.awaited and self.clock() < (until := deadline()):
            yield until

    def close(self) -> None:
        self.answers.poll = None

    def retry_at(self, attempt: int) -> float:
        if self.attempts is not None:
            return self.clock()  # Simulated devices do not mend with time.
        return self.clock() + min(2.0 ** min(attempt - 1, 10), LONGEST_RETRY)
