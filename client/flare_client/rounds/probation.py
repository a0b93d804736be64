"""A task that came over the link must work here before its model replaces the owner's export."""

from flare_client.rounds.run_state import RunState
from flare_common.protocol.wire import round_pb2 as wire


class Probation:
    """Passed by training a round, or by sitting out of a run that others have trained."""

    def __init__(self) -> None:
        self._failed = self._sat_out = False

    def hear(self, request: wire.Request, reply: wire.Reply) -> None:
        self._failed |= reply.HasField("failure")
        self._sat_out |= reply.HasField("skipped") or request.HasField("finish")

    def passed(self, run: RunState) -> bool:
        if not run.replica.round:  # Nobody has trained this model yet.
            return False
        return run.residual.trained > 0 or (self._sat_out and not self._failed)
