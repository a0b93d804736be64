"""One round as the device would work it, which the server and the saved state never see."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError

from flare_client.assembly import site_of
from flare_client.link.dialer import Dialer
from flare_client.link.grpc_stream import Lost
from flare_client.link.handshake import WrongServer
from flare_client.link.responder import Answer
from flare_client.options import Options
from flare_client.privacy.protecting import Protection
from flare_client.rounds.device import Device
from flare_client.rounds.store import Store
from flare_client.training.learner import Learner, SittingOut
from flare_client.training.task_learner import open_task_learner
from flare_common.console.config import combine
from flare_common.errors import FlareError, TransientError, WrongServerError
from flare_common.model.replica import Replica
from flare_common.protocol.brief import write_brief
from flare_common.protocol.link import TIMING
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings, TrainingSettings
from flare_common.task import load_task

ROUNDS = 200
"""A private step's batch depends on the length of the run."""


class _Briefed(Exception):
    """The server has said all that a dry run needs."""


class _DialOnce(Dialer):
    _failures = 0

    async def _back_off(self, error: Lost) -> None:
        self._failures += 1
        if self._failures < len(self._gateways):
            return
        if isinstance(error, WrongServer):
            raise WrongServerError(str(error))
        raise TransientError(
            f"No link to {self._server}: {error}. "
            "Check the address, that a run is going on there, and that its port is open."
        )

    async def _wait_for_allowance(self) -> None:
        if self._allowance and self._allowance.exhausted:
            raise TransientError("The --allowance is used up. Raise it, or wait.")


class DryRun:
    """A device whose state lies in a scratch folder."""

    def __init__(self, options: Options, scratch: Path) -> None:
        self.brief: wire.Brief | None = None
        self._options = options
        self._scratch = scratch
        self._device = Device(self._open_learner, Store(scratch))

    def ask_server(self, server: str) -> None:
        """Get in, enrolling if need be, and leave with the run's brief."""

        async def ask(frame: bytes) -> Answer:
            if self._options.app:
                raise _Briefed  # Being let in is all that is tried for an app.
            request = wire.Request()
            with suppress(DecodeError):  # The device says what is wrong with such a frame.
                request.ParseFromString(frame)
            if not request.HasField("brief"):
                return self._answer(frame)
            self.brief = request.brief
            raise _Briefed

        options = self._options
        dialer = _DialOnce(ask, options, options.state_folder, options.device_name)
        try:
            with suppress(_Briefed):
                asyncio.run(asyncio.wait_for(dialer.run(), 2 * TIMING.patience))
        except TimeoutError:
            raise TransientError(f"{server} names no run. Look at its log.") from None

    def train(self) -> tuple[str, str]:
        """Returns what happened, and whether that is "ok" or calls for a "note"."""
        brief = self.brief or self._own_brief()
        self._answer(wire.Request(brief=brief).SerializeToString())
        run = self._device.run
        assert run is not None
        job = wire.Train(loss_ratio=1, privacy=wire.Privacy(rounds=ROUNDS, rounds_left=ROUNDS))
        if objection := Protection(self._options.max_epsilon).objection(run.learner):
            return f"The device would sit out: {objection}.", "note"
        try:
            # The first round also pays for loading the data and more of torch.
            for _ in range(2):
                began = time.monotonic()
                update = run.train(job, lambda: None).update
                run.replica.round += 1
        except SittingOut as excuse:
            return f"The device would sit out: {excuse}. Is --data right?", "note"
        return (
            f"{brief.task} trains {run.layout.size:,} weights on {update.examples:,} examples, "
            f"in {time.monotonic() - began:.2g} s a round.",
            "ok",
        )

    def save(self) -> int:
        """Returns the bytes that one save writes."""
        self._device.save()
        return sum(path.stat().st_size for path in self._scratch.iterdir())

    def _answer(self, frame: bytes) -> Answer:
        answer = self._device.answer(frame)
        if answer.fatal:
            raise FlareError(answer.fatal)
        return answer

    def _own_brief(self) -> wire.Brief:
        """What a server would say that runs the task with the task's own settings."""
        task = load_task(self._options.task or "")
        settings = combine(Settings, task.settings)
        site = replace(site_of(self._options), options=settings.task)
        site.state.mkdir(exist_ok=True)
        weights = task.weights_of(task.seeded_model(site, settings.seed), site)
        layout = weights.layout
        settings = settings.for_model(layout.size, len(layout.trained))
        return write_brief(b"check", task, settings, layout, Replica(weights, weights.flat).digests)

    def _open_learner(self, brief: wire.Brief, settings: TrainingSettings) -> Learner:
        task = load_task(self._options.task) if self._options.task else None
        return open_task_learner(task, site_of(self._options), None, brief, settings)
