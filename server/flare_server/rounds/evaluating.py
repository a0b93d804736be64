"""Evaluating a round: the fleet's buffers first, then the devices' scores and the server's."""

import logging
import math
from collections.abc import Callable
from itertools import count

from flare_common.errors import FlareError
from flare_common.learning.figures import Figures
from flare_common.protocol.buffers import read_buffers, rounded
from flare_server.aggregation import buffers, suspicion
from flare_server.aggregation.standing import EXPLANATIONS
from flare_server.rounds.poll import Phase, Poll, Turn
from flare_server.rounds.poller import Poller
from flare_server.rounds.pooling import pooled
from flare_server.rounds.reporting import Reporter
from flare_server.rounds.scoring import QUICK, Scorer, Scoring
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

CALIBRATING_DEVICES = 4
FINAL_CALIBRATING_DEVICES = 32
MISSED_FOR = 7 * 86_400.0
"""A figure counts as lacking a device until that has been away so long, or is revoked."""


def evaluate(poller: Poller, scorer: Scorer, reporter: Reporter) -> Phase:
    """Have the last round's model scored and kept, if its buffers can be had."""
    run, record = poller.run, poller.run.record
    yield from measure_buffers(poller)
    if not run.model.has_buffers:
        return
    metrics: Figures = {}
    coverage = None
    if scorer.on_devices:
        poll = Poll("validate", run.round)
        poll.quiet_until = 0 if run.complete else record["time"] + run.every
        yield Turn("configure", poll)
        yield from poller.wait(poll, poller.ask(poll))
        poller.polls.close()
        scorer.pool.screen(poll.answers, poller.polls.blame)
        yield Turn("aggregate", poll)
        reports = {d: reply.scores for d, reply in poll.answers.items() if reply.HasField("scores")}
        totals = pooled(reports.values()) if poll.metrics is None else poll.metrics
        metrics = {**totals, **scorer.pool.of_scorers(reports.values())}
        coverage = {
            "devices": len(reports),
            "of": len(poller.attendance.members(MISSED_FOR) | reports.keys()),
            "examples": sum(scores.examples for scores in reports.values()),
        }
    for key, size in poller.polls.take_traffic().items():
        record[key] += size
    worth_a_wait = scorer.quick and not scorer.unfinished
    scorer.submit(Scoring(record, run.model.copy(), not run.exploded, metrics, coverage))
    patience = math.inf if run.complete or scorer.awaited else QUICK * worth_a_wait
    yield from settle(run, scorer, reporter, poller.clock, patience)


def settle(
    run: Run, scorer: Scorer, reporter: Reporter, clock: Callable[[], float], patience: float = 0
) -> Phase:
    """Record the evaluations that have finished, waiting so long for the rest."""
    until = clock() + patience
    while True:
        for scoring in scorer.finished(wait=min(patience, 0.05)):
            scorer.write_figures(scoring)
            if scoring.model and scoring.worth_keeping:
                run.keep_model(scoring.record, scoring.model)
            reporter.amend(scoring.record)
            scorer.patience.note(scoring.record)
        if not scorer.unfinished or clock() >= until:
            return
        yield clock()


def measure_buffers(poller: Poller) -> Phase:
    if poller.run.model.has_buffers:
        return
    final = poller.run.complete
    yield from _calibrate_without_fail(poller) if final else calibrate(poller, CALIBRATING_DEVICES)


def calibrate(poller: Poller, size: int, until: float = math.inf) -> Phase:
    """Pool the buffers of up to `size` devices, if any answers in time."""
    ready, round = poller.sessions.ready, poller.run.round
    among = [d for d in poller.run.devices.recent(round) if d.counted == round and d in ready]
    poll = Poll("calibrate", round, poller.draw(size, among or ready, 1))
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
    run, reports = poller.run, {}
    for device, reply in poll.answers.items():
        try:
            if reply.HasField("buffers"):
                reports[device] = read_buffers(reply.buffers, run.layout)
        except ValueError as error:
            poller.polls.blame(device, str(error))
            reply.ClearField("buffers")
    if reports:
        # One with wrongly scaled data may be in a draw too small to show it.
        trusted = {d: report for d, report in reports.items() if d.suspicion != "data scale"}
        reports = trusted or reports
        strays = buffers.strays(reports, run.layout)
        if len(reports) >= suspicion.FEWEST_PEERS:
            for device in reports:
                if device in strays and not device.odd_buffers:
                    log.warning("Device %s: %s", device.name, EXPLANATIONS["buffers"])
                device.odd_buffers = device in strays
            run.devices.unsaved.update(reports)
        sound = [report for device, report in reports.items() if device not in strays]
        mean = buffers.pool(sound or [*reports.values()], run.layout)
        # Rounded before any scoring, so that all hold the same. The final model is worth its bytes.
        run.model.buffers = mean if run.complete else rounded(mean, run.layout)
        run.model.buffers_round = run.round
    return bool(reports)
