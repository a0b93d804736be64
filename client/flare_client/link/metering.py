"""Learning the run's plan from the server, and telling it how this device stands with that."""

from dataclasses import replace

from flare_client.link.allowance import Allowance
from flare_client.link.responder import Answer
from flare_common.flower.app_terms import FLOWER_MESSAGE
from flare_common.protocol import carrier
from flare_common.protocol.greeting import greeting_in
from flare_common.protocol.wire import round_pb2 as wire

_NEWS_SHARE = 0.01
_RESPONSE = 1 / 3
_OUTAGE = 3 * carrier.RECONNECT
"""More overhead than this in one round says nothing of the next."""


def plan_in(frame: bytes) -> int | None:
    """The plan that a greeting names, 0 if it names none, and None for any other frame."""
    if greeting := greeting_in(frame):
        return greeting.plan and max(greeting.plan, carrier.SMALLEST_LIMIT)
    return None


class UsageReports:
    """Measures what the path adds to a round's messages, from one rest to the next."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._explained: int | None = None
        """What the allowance's total would be with no overhead since the last rest."""
        self._overhead: float | None = None
        self._told = 0

    def add_to(self, answer: Answer, request: bytes) -> Answer:
        allowance = self._allowance
        if self._explained is not None:
            self._explained += carrier.carried(len(request))
        if answer.rest:
            self._note_rest()
        if self._explained is not None:
            self._explained += carrier.carried(len(answer.frame))
        news = abs(allowance.spent - self._told) >= _NEWS_SHARE * allowance.plan
        due = answer.rest or answer.finished or news
        if not (allowance.plan and due) or request.startswith(FLOWER_MESSAGE):
            return answer
        self._told = allowance.spent
        overhead = None if self._overhead is None else round(self._overhead)
        usage = wire.Usage(spent=self._told, daily=round(allowance.daily), overhead=overhead)
        # Two messages one after the other are read as one, with the fields of both.
        return replace(answer, frame=answer.frame + wire.Reply(usage=usage).SerializeToString())

    def _note_rest(self) -> None:
        if self._explained is not None:
            before = carrier.RECONNECT if self._overhead is None else self._overhead
            overhead = min(max(self._allowance.total - self._explained, -_OUTAGE), _OUTAGE)
            self._overhead = before + _RESPONSE * (overhead - before)
        self._explained = self._allowance.total
