"""Telling training that has diverged from a device that is at fault."""

from flare_common.errors import FlareError
from flare_server.rounds.attendance import Attendance
from flare_server.rounds.poll import Poll
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run

DIVERGED_ATTEMPTS = 3
WITNESSES = 3
EXPLODED_ROUNDS = 10


class DivergedRunError(FlareError):
    """Ends a run whose model is past saving."""

    def __init__(self, round: int, cause: str) -> None:
        super().__init__(
            f"Training diverged in round {round}: {cause}. Lower the rate with --set lr=…, and "
            "start a new run from the last good model with --init and this run's model.safetensors."
        )


class Divergence:
    """Watches the losses and the failed rounds, and raises `DivergedRunError`."""

    def __init__(self, run: Run, attendance: Attendance) -> None:
        self._run = run
        self._attendance = attendance
        self._exploded = self._attempts = 0
        self._witnesses: set[DeviceRecord] = set()

    def after_round(self) -> None:
        run = self._run
        self._attempts, self._witnesses = 0, set()
        self._exploded = self._exploded + 1 if run.exploded else 0
        if self._exploded == EXPLODED_ROUNDS:
            raise self._explosion()

    def before_finishing(self) -> None:
        """Patience or a strategy may make a round the last after it has been reported."""
        if self._run.exploded and self._run.round not in self._run.kept.rounds():
            raise self._explosion()

    def after_failed_attempt(self, poll: Poll, last: bool) -> None:
        """One device's word does not end the run while others that could train are yet to try."""
        failures = {d: reply.failure for d, reply in poll.answers.items() if not reply.skipped}
        if not failures or not all(failure.diverged for failure in failures.values()):
            self._attempts, self._witnesses = 0, set()
            return
        self._attempts += 1
        self._witnesses |= failures.keys()
        if able := self._attendance.members():  # A device that never counted may hold bad data.
            agreed = len(self._witnesses & able) >= min(WITNESSES, len(able))
        else:
            gathered = self._run.settings.min_devices
            agreed = len(self._witnesses) >= min(WITNESSES, gathered if gathered > 1 else WITNESSES)
        if self._attempts >= DIVERGED_ATTEMPTS and (agreed or last):
            text = next(iter(failures.values())).text
            raise DivergedRunError(poll.round + 1, f"every device reports {text!r}")

    def _explosion(self) -> DivergedRunError:
        run = self._run
        first, loss = run.journal.facts.first_loss, run.record["train_loss"]
        return DivergedRunError(run.round, f"the loss has gone from {first:.3g} to {loss:.3g}")
