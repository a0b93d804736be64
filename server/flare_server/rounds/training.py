"""Gathering devices, and training one round with them."""

import logging
import math
from itertools import count

from flare_common.errors import FlareError
from flare_server.rounds.divergence import Divergence
from flare_server.rounds.evaluating import measure_buffers
from flare_server.rounds.poll import Phase, Poll, Turn
from flare_server.rounds.poller import Poller
from flare_server.rounds.scoring import Scorer
from flare_server.storage.metrics_file import Record
from flare_server.wording import count_of

log = logging.getLogger(__name__)

REJOIN_GRACE = 120.0


def gather(poller: Poller) -> Phase:
    """Wait for enough devices to begin, or for those of the last round to come back."""
    ready, said = poller.sessions.ready, None
    until = poller.began + REJOIN_GRACE if poller.run.round else math.inf
    idle_until = poller.began + poller.pace.idle_seconds
    while poller.clock() < until:
        needed = max(poller.run.settings.min_devices, len(poller.regulars))
        if len(ready) >= needed and ready.keys() >= poller.regulars:
            return
        if said != (said := len(ready)) and (said < 10 or said % 100 == 0):
            log.info("Waiting for devices: %d of %d.", said, needed)
        if poller.clock() >= idle_until:
            idle_until = poller.clock() + poller.pace.interval
            poller.sessions.rest_until(idle_until)
        yield min(until, idle_until)


def train(poller: Poller, scorer: Scorer, divergence: Divergence) -> Phase:
    """Wait for the next round's time, ask until it has enough updates, and commit it."""
    run, polls, clock, settings = poller.run, poller.polls, poller.clock, poller.run.settings
    opens = min(run.record.get("time", -math.inf), clock()) + run.every
    if not run.round:
        opens = poller.sessions.rests_end
    if clock() < opens:
        poller.sessions.rest_until(opens)
    while clock() < opens:
        yield opens
    poller.pace.open_round(poller.candidates)
    number, opened, algorithm = run.round + 1, clock(), run.model.algorithm
    limit = algorithm.compressor(run.layout, algorithm.settings_at(settings, run.loss_ratio)).limit
    last = number == settings.rounds or scorer.patience.exhausted
    more_jobs = last or (scorer.due(number) and scorer.needs_devices)
    for attempt in count(1):
        poll = Poll("train", run.round, poller.sample(attempt), limit=limit)
        yield Turn("configure", poll)
        now = clock()
        if run.every and not (more_jobs or (poll.inspected and run.layout.travelling)):
            poll.quiet_until = now + run.every
        deadline = poller.ask(poll)
        yield from poller.wait(poll, deadline)
        retry_at = max(now + run.every, poller.retry_at(attempt))
        while True:
            if len(polls.arrivals) >= settings.min_updates and (
                poller.attempts or poller.attendance.allows(poller.present(poll))
            ):
                yield Turn("aggregate", poll)
                polls.decode_arrivals()
                if enough := len(polls.arrivals) >= settings.min_updates:
                    yield from _commit(poller, poll, opened, now)
                yield Turn("aggregated", poll)
                if enough:
                    return
            if clock() >= retry_at:
                break
            yield min(retry_at, poller.attendance.wake_at)
            yield from poller.wait(poll, deadline)
        if len(polls.arrivals) < settings.min_updates:
            divergence.after_failed_attempt(poll, attempt == poller.attempts)
            _say_why_waiting(poller, poll, attempt)


def _commit(poller: Poller, poll: Poll, opened: float, asked: float) -> Phase:
    polls = poller.polls
    polls.close()
    poller.attendance.note(poller.present(poll))
    poller.renew_regulars(poll)
    traffic = polls.take_traffic()
    arrivals = polls.take_arrivals()

    def measure() -> Record:
        times = {"seconds": round(poller.clock() - opened, 4), "time": round(asked, 3)}
        return traffic | times | poller.pace.close_round(s.payload for s in arrivals.values())

    poller.run.commit(arrivals, measure)
    if poll.inspected:
        yield from measure_buffers(poller)


def _say_why_waiting(poller: Poller, poll: Poll, attempt: int) -> None:
    arrivals, giving_up = poller.polls.arrivals, attempt == poller.attempts
    text = (
        f"Round {poll.round + 1} {'has failed' if giving_up else 'is waiting'}: it needs "
        f"{count_of(poller.run.settings.min_updates, 'update')} and has {len(arrivals)}."
    )
    if idle := [device for device in poll.answers if device not in arrivals and device.note]:
        text += f" {idle[0].name} says: {idle[0].note}"  # Last, as it has its own punctuation.
    if giving_up:
        raise FlareError(text)
    log.info("%s", text)
