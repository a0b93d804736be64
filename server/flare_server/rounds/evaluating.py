"""Evaluating a round: the fleet's buffers first, then the devices' scores and the server's."""

import logging
import math
from itertools import count

from flare_common.errors import FlareError
from flare_common.protocol.brief import read_buffers
from flare_server.aggregation import influence
from flare_server.rounds.answers import Poll
from flare_server.rounds.poll import Phase, Poller
from flare_server.rounds.scoring import Scorer

log = logging.getLogger(__name__)

CALIBRATING_DEVICES = 4
FINAL_CALIBRATING_DEVICES = 32


def evaluate(poller: Poller, scorer: Scorer) -> Phase:
    """Add metrics to the last round's record and keep its model, if its buffers can be had."""
    run, record = poller.run, poller.run.record
    if run.layout.travelling and run.complete:
        yield from _calibrate_without_fail(poller)
    elif run.layout.travelling:
        yield from calibrate(poller, CALIBRATING_DEVICES)
    if not run.has_buffers:
        return
    reports = []
    if run.task.validation_data is not None:
        quiet_until = 0 if run.complete else record["time"] + run.settings.every
        poll, deadline = poller.open("validate", None, quiet_until)
        yield from poller.wait(poll, deadline)
        poller.close()
        reports = [reply.scores for reply in poll.answers.values()]
    record["metrics"] = scorer.metrics(reports)
    for key, size in poller.answers.take_traffic().items():
        record[key] += size
    if run.complete or not run.exploded:
        run.keep_model(record["metrics"])


def calibrate(poller: Poller, size: int, until: float = math.inf) -> Phase:
    """Pool the buffers of up to `size` devices, if any answers in time."""
    ready = poller.sessions.ready
    among = {device for device in ready if device.counted == poller.run.round} or ready
    poll, deadline = poller.open("calibrate", poller.draw(size, among, 1))
    yield from poller.wait(poll, lambda: min(deadline(), until))
    poller.close()
    _pool(poller, poll)


def _calibrate_without_fail(poller: Poller) -> Phase:
    """The final model cannot do without its buffers, so it waits for a device to give them."""
    run = poller.run
    yield from calibrate(poller, FINAL_CALIBRATING_DEVICES)
    for attempt in count(1):
        if run.has_buffers:
            return
        if attempt == poller.attempts:
            raise FlareError("No device could measure the final model's buffers.")
        log.info("Waiting for a device to measure the final model's buffers.")
        invited = poller.draw(FINAL_CALIBRATING_DEVICES, poller.sessions.ready, attempt + 1)
        poll, deadline = poller.open("calibrate", invited or None)
        yield from poller.wait(poll, deadline)
        retry_at = poller.retry_at(attempt)
        while not _pool(poller, poll) and poller.clock() < retry_at:
            yield retry_at
        poller.close()


def _pool(poller: Poller, poll: Poll) -> bool:
    run, reports = poller.run, []
    for device, reply in poll.answers.items():
        try:
            if reply.HasField("buffers"):
                reports.append(read_buffers(reply.buffers, run.layout))
        except ValueError as error:
            poller.answers.blame(device, str(error))
            reply.ClearField("buffers")
    if reports:
        run.buffers, run.buffers_round = influence.pool_buffers(reports, run.layout), run.round
    return bool(reports)
