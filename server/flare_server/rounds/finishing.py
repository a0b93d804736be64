"""The two good ends of a run: its last round, and a clean stop."""

import logging
import math

from flare_common.console.progress import format_duration
from flare_server.rounds.deadlines import SLACK
from flare_server.rounds.evaluating import FINAL_CALIBRATING_DEVICES, calibrate, measure_buffers
from flare_server.rounds.poll import Phase, Poll
from flare_server.rounds.poller import Poller, expected
from flare_server.storage.roster import DeviceRecord
from flare_server.wording import count_of

log = logging.getLogger(__name__)

FINISH_GRACE = 60.0
STOP_GRACE = 3.0
"""For scores, and again for buffers. Docker kills a container 10 s after it stops it."""


def finish(poller: Poller) -> Phase:
    """Hand out the final model, to those who are here and those who have only just left."""
    run, here, opened = poller.run, poller.sessions.by_device, poller.clock()
    if run.round not in run.kept.rounds():  # The run was ended between evaluations.
        yield from measure_buffers(poller)
        run.keep_model()
    run.publish()
    recent = poller.regulars | expected(
        device
        for device in run.devices.values()
        if device.outcome != "failing" and device.last_contact > run.record["time"] - FINISH_GRACE
    )
    poll = Poll("finish", run.round)
    poller.sessions.ask_all(poll, {d for d in recent if d.finished != run.round})

    # Devices may have been told to rest before it was known that the run ends.
    back_at = poller.sessions.rests_end
    if back_at > opened and poll.awaited - here.keys():
        log.info("Resting devices get the final model in %s.", format_duration(back_at - opened))

    def patience(device: DeviceRecord) -> float:
        session = here.get(device)
        if device in poll.answers or (session.parked if session else device not in poll.awaited):
            return -math.inf
        since = max(device.last_contact, poller.began, session.asked_at if session else back_at)
        if not (session and session.catch_up):
            # Or a device that crashes each time it joins would hold the server for ever.
            since = min(since, max(opened, back_at) + FINISH_GRACE)
        return since + max(FINISH_GRACE, SLACK * device.seconds)

    while waiting := poll.awaited | (here.keys() - poll.answers.keys()):
        # The others cannot matter until this one is done, so an event costs no pass over them.
        last = max(waiting, key=patience)
        if poller.clock() >= patience(last):
            log.info("Not waiting any longer for %s.", count_of(len(waiting), "device"))
            return
        while poller.clock() < (until := patience(last)):
            yield until


def stop(poller: Poller) -> Phase:
    """Leave the newest model that is sound, with buffers measured for it if it has any."""
    run = poller.run
    poller.polls.close()
    if not run.round:
        return
    if run.round not in run.kept.rounds() and not run.exploded:
        if not run.model.has_buffers:
            yield from calibrate(poller, FINAL_CALIBRATING_DEVICES, poller.clock() + STOP_GRACE)
        if run.model.has_buffers:
            run.keep_model()
    if (kept := run.publish()) < run.round and not run.ending:
        cause = "its loss has exploded" if run.exploded else "no device measured its buffers"
        log.warning("The model left is round %d's, not round %d's: %s.", kept, run.round, cause)
