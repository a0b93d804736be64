"""Gathering devices, and training one round with them."""

import logging
import math
from itertools import count

from flare_common.errors import FlareError
from flare_server.rounds.answers import Poll
from flare_server.rounds.divergence import Divergence
from flare_server.rounds.poll import Phase, Poller, expected
from flare_server.wording import count_of

log = logging.getLogger(__name__)

REJOIN_GRACE = 120.0


def gather(poller: Poller) -> Phase:
    """Wait for enough devices to begin, or for those of the last round to come back."""
    ready, said = poller.sessions.ready, None
    until = poller.began + REJOIN_GRACE if poller.run.round else math.inf
    while poller.clock() < until:
        needed = max(poller.run.settings.min_devices, len(poller.regulars))
        if len(ready) >= needed and ready.keys() >= poller.regulars:
            return
        if said != (said := len(ready)) and (said < 10 or said % 100 == 0):
            log.info("Waiting for devices: %d of %d.", said, needed)
        yield until


def train(poller: Poller, divergence: Divergence) -> Phase:
    """Wait for the next round's time, ask until it has enough updates, and commit it."""
    run, answers, clock, settings = poller.run, poller.answers, poller.clock, poller.run.settings
    opens = min(run.record.get("time", -math.inf), clock()) + settings.every
    while clock() < opens:
        yield opens
    number, opened = run.round + 1, clock()
    at_ratio = run.algorithm.settings_at(settings, run.loss_ratio)
    limit = run.algorithm.compressor(run.layout, at_ratio).limit
    last_job = number != settings.rounds and not (
        run.evaluates(number) and run.evaluation_needs_devices
    )
    for attempt in count(1):
        now, invited = clock(), None
        if settings.sample < 1 and (among := poller.candidates()):
            size = max(math.ceil(settings.sample * len(among)), settings.min_updates)
            invited = poller.draw(size, among, attempt)
        poll, deadline = poller.open(
            "train", invited, now + settings.every if last_job else 0, limit
        )
        yield from poller.wait(poll, deadline)
        retry_at = max(now + settings.every, poller.retry_at(attempt))
        while answers.sound_updates() < settings.min_updates and clock() < retry_at:
            yield retry_at
            yield from poller.wait(poll, deadline)
        if len(answers.arrivals) >= settings.min_updates:
            break
        divergence.after_failed_attempt(poll, poller.candidates(), attempt == poller.attempts)
        _say_why_waiting(poller, poll, attempt)
    poller.close()
    unasked = poller.regulars - invited if invited else set()
    poller.regulars = expected(unasked | poll.answers.keys() | answers.arrivals.keys())
    traffic = answers.take_traffic()
    run.commit(
        answers.take_arrivals(),
        lambda: traffic | {"seconds": round(clock() - opened, 4), "time": round(now, 3)},
    )


def _say_why_waiting(poller: Poller, poll: Poll, attempt: int) -> None:
    arrivals, giving_up = poller.answers.arrivals, attempt == poller.attempts
    text = (
        f"Round {poll.round + 1} {'has failed' if giving_up else 'is waiting'}: it needs "
        f"{count_of(poller.run.settings.min_updates, 'update')} and has {len(arrivals)}."
    )
    if idle := [device for device in poll.answers if device not in arrivals]:
        text += f" {idle[0].name} says: {idle[0].note}"  # Last, as it has its own punctuation.
    if giving_up:
        raise FlareError(text)
    log.info("%s", text)
