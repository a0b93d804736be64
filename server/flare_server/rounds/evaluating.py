"""Evaluating a round: the fleet's buffers first, then the devices' scores and the server's."""

import logging
import math
from itertools import count

from flare_common.errors import FlareError
from flare_common.protocol.brief import read_buffers
from flare_server.aggregation import influence
from flare_server.rounds.poll import Phase, Poll, Turn
from flare_server.rounds.poller import Poller
from flare_server.rounds.scoring import Scorer, pooled

log = logging.getLogger(__name__)

CALIBRATING_DEVICES = 4
FINAL_CALIBRATING_DEVICES = 32


def evaluate(poller: Poller, scorer: Scorer) -> Phase:
    """Add metrics to the last round's record and keep its model, if its buffers can be had."""
    run, record = poller.run, poller.run.record
    yield from measure_buffers(poller)
    if not run.model.has_buffers:
        return
    poll = Poll("validate", run.round)
    if scorer.on_devices:
        poll.quiet_until = 0 if run.complete else record["time"] + run.settings.every
        yield Turn("configure", poll)
        yield from poller.wait(poll, poller.ask(poll))
        poller.polls.close()
        yield Turn("aggregate", poll)
    if poll.metrics is None:
        poll.metrics = pooled(reply.scores for reply in poll.answers.values())
    record["metrics"] = scorer.metrics(poll.metrics)
    for key, size in poller.polls.take_traffic().items():
        record[key] += size
    if run.complete or not run.exploded:
        run.keep_model(record["metrics"])


def measure_buffers(poller: Poller) -> Phase:
    if poller.run.model.has_buffers:
        return
    final = poller.run.complete
    yield from _calibrate_without_fail(poller) if final else calibrate(poller, CALIBRATING_DEVICES)


def calibrate(poller: Poller, size: int, until: float = math.inf) -> Phase:
    """Pool the buffers of up to `size` devices, if any answers in time."""
    ready = poller.sessions.ready
    among = {device for device in ready if device.counted == poller.run.round} or ready
    poll = Poll("calibrate", poller.run.round, poller.draw(size, among, 1))
    deadline = poller.ask(poll)
    yield from poller.wait(poll, lambda: min(deadline(), until))
    poller.polls.close()
    _pool(poller, poll)


def _calibrate_without_fail(poller: Poller) -> Phase:
    """The final model cannot do without its buffers, so it waits for a device to give them."""
    run = poller.run
    yield from calibrate(poller, FINAL_CALIBRATING_DEVICES)
    for attempt in count(1):
        if run.model.has_buffers:
            return
        if attempt == poller.attempts:
            raise FlareError("No device could measure the final model's buffers.")
        log.info("Waiting for a device to measure the final model's buffers.")
        invited = poller.draw(FINAL_CALIBRATING_DEVICES, poller.sessions.ready, attempt + 1)
        poll = Poll("calibrate", run.round, invited or None)
        yield from poller.wait(poll, poller.ask(poll))
        retry_at = poller.retry_at(attempt)
        while not _pool(poller, poll) and poller.clock() < retry_at:
            yield retry_at
        poller.polls.close()


def _pool(poller: Poller, poll: Poll) -> bool:
    run, reports = poller.run, []
    for device, reply in poll.answers.items():
        try:
            if reply.HasField("buffers"):
                reports.append(read_buffers(reply.buffers, run.layout))
        except ValueError as error:
            poller.polls.blame(device, str(error))
            reply.ClearField("buffers")
    if reports:
        run.model.buffers = influence.pool_buffers(reports, run.layout)
        run.model.buffers_round = run.round
    return bool(reports)
