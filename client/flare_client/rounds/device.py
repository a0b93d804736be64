"""The device's side of the round protocol: one frame in, one frame out."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from flare_client.link.responder import Answer
from flare_client.privacy.protecting import Protection
from flare_client.rounds.export import Exporter
from flare_client.rounds.probation import Probation
from flare_client.rounds.progress import DownloadProgress
from flare_client.rounds.run_state import Decode, RunState, settings_in
from flare_client.rounds.store import Store
from flare_client.training.learner import DivergedError, Learner, SittingOut
from flare_common import codec
from flare_common.errors import FlareError, TransientError, UnfitError, WrongServerError, printable
from flare_common.privacy.disclosure import privacy_unit, same_run, withhold
from flare_common.protocol.brief import layout_in, next_ticket
from flare_common.protocol.greeting import brief_id, read_request
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings

log = logging.getLogger(__name__)

SAVE_EVERY = 600.0
DONE = wire.Empty()
FINAL_OUTCOMES = ("update", "skipped", "scores", "done")
"""After any other, the server has more to ask, whatever rest it named."""


def in_memory(size: int, processor: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device=processor)


@dataclass
class Device:
    """Answers the server's requests, across sessions and runs, and decides when to save."""

    open_learner: Callable[[wire.Brief, TrainingSettings], Learner]
    store: Store
    name: str = ""
    identity: str = ""
    """Who the device says it is, where the transport cannot tell."""
    export: Path | None = None
    save_every: float = SAVE_EVERY
    """With 0, every frame is saved before it is answered, and may be the process's only one."""
    objection: Callable[[int], str] = lambda round: ""
    """Why the device should not work on this round, if it should not."""
    allocate: Callable[[int, torch.device], Tensor] = in_memory
    decode: Decode = codec.decode
    clock: Callable[[], float] = time.monotonic
    tickets: random.Random = field(default_factory=random.SystemRandom)
    on_reply: Callable[[wire.Request, wire.Reply], None] = lambda request, reply: None
    stay: bool = False
    """Sit out a run that it cannot join, so as to be there for the next."""
    probation: Probation | None = None
    protection: Protection = field(default_factory=Protection)

    def __post_init__(self) -> None:
        self._show_download = DownloadProgress()
        self.run: RunState | None = None
        self._ticket: int | None = None
        self._unsaved = False
        self._save_at = self.clock() + self.save_every
        self._exporter = Exporter(self.export, self.clock)
        self._refusals: dict[bytes, wire.Reply] = {}
        """For the last brief that it could not join, if any."""
        self._unit: str | None = None
        """What the last brief's run protects, if it is private."""
        self._trouble = ""
        self._last_excuse = ""

    def answer(self, frame: bytes) -> Answer:
        request, fatal, wrong_server = wire.Request(), "", False
        try:
            read_request(frame, request)
            reply = self._reply(request)
        except TransientError:
            raise
        except (FlareError, DecodeError) as error:
            fatal, wrong_server = printable(str(error)), isinstance(error, WrongServerError)
            reply = wire.Reply(failure=wire.Failure(text=fatal))
        if self._unit or self.protection.max_epsilon is not None:
            withhold(reply)
        reply.ticket = request.ticket
        self.on_reply(request, reply)
        if self.probation:
            self.probation.hear(request, reply)
        finished = request.HasField("finish") and reply.HasField("done")
        if finished:
            self._save_at = self.clock()
        if finished or request.HasField("buffers"):
            self._exporter.hurry()  # The next chance may be long in coming.
        if not self.save_every:
            self.save()
        self.idle()
        rest = request.rest if reply.WhichOneof("outcome") in FINAL_OUTCOMES else 0
        return Answer(reply.SerializeToString(), rest, finished, fatal, wrong_server)

    def idle(self) -> None:
        try:
            try:
                self._export()
            finally:
                if self.clock() >= self._save_at:
                    self.save()
        except TransientError as error:
            if str(error) != self._trouble:
                log.warning("%s Training goes on.", error)
            self._trouble = str(error)

    def close(self) -> None:
        """Bring the state and the export up to date, or raise."""
        self.save()
        self._exporter.hurry()
        self._export()

    def save(self) -> None:
        self._save_at = self.clock() + self.save_every
        if self.run and self._unsaved:
            self.store.save(self.run, None if self.save_every else self._ticket)
            self._unsaved = False

    def replay(self, request: wire.Request) -> None:
        """Work again through a request that this device had answered since its last save."""
        if self.run is None and (stored := self.store.brief()):
            self._join(stored)
        self._ticket = request.ticket - 1
        self._reply(request)

    def _export(self) -> None:
        if self.run and (self.probation is None or self.probation.passed(self.run)):
            self._exporter.update(self.run)

    def _reply(self, request: wire.Request) -> wire.Reply:
        job = request.WhichOneof("job")
        if job == "greeting":
            return self._greet(request.greeting)
        if job == "brief":
            return self._begin_session(request.brief)
        if self.run is None and not self.save_every and (stored := self.store.brief()):
            self._join(stored)
        run = self.run
        if run is None or self._ticket is None or request.ticket != next_ticket(self._ticket):
            return wire.Reply(lost=DONE)
        self._ticket, self._unsaved = request.ticket, True
        try:
            run.follow(request, self.store.keep_block, self.decode)
        except (ValueError, IndexError, RuntimeError) as error:
            self.run = None  # It may be half changed, so it must not be saved.
            raise FlareError(f"The server sent a model that does not fit: {error}.") from error
        self._show_download(request)
        if not request.HasField("digest"):
            return wire.Reply(done=DONE)
        if not run.whole:
            return wire.Reply(digests=run.replica.digests.tobytes())
        return self._work(run, request)

    def _work(self, run: RunState, request: wire.Request) -> wire.Reply:
        def check_allowed() -> None:
            if excuse := self.objection(request.round + 1):
                raise SittingOut(excuse)

        name = self.name or "This device"
        try:
            job = request.WhichOneof("job")
            if job not in (None, "finish") and (refusal := self.protection.objection(run.learner)):
                raise SittingOut(refusal)
            match job:
                case "train":
                    reply = run.train(request.train, check_allowed)
                case "calibrate":
                    check_allowed()
                    reply = run.calibrate()
                case "validate" if self._unit:
                    raise SittingOut("scores are withheld in a private run")
                case "validate":
                    check_allowed()
                    reply = run.validate(request.validate)
                case _:
                    reply = wire.Reply(done=DONE)
        except SittingOut as excuse:
            if str(excuse) != self._last_excuse:
                log.info("%s sits out: %s.", name, excuse)
            self._last_excuse = str(excuse)
            return wire.Reply(skipped=str(excuse))
        except Exception as error:  # The task's own code may raise anything.
            if isinstance(error, UnfitError) and not self.stay:
                raise
            text = printable(f"{type(error).__name__}: {error}")
            if text != self._last_excuse:
                log.exception("%s fails in round %d.", name, request.round + 1)
            self._last_excuse = text
            diverged = isinstance(error, DivergedError)
            return wire.Reply(failure=wire.Failure(text=text, diverged=diverged))
        self._last_excuse = ""
        return reply

    def _greet(self, greeting: wire.Greeting) -> wire.Reply:
        if refusal := self._refusals.get(greeting.brief):
            return refusal
        known = self.run.brief if self.run else self.store.brief()
        if known is None or brief_id(known) != greeting.brief:
            return wire.Reply(unbriefed=DONE)
        return self._begin_session(known)

    def _begin_session(self, brief: wire.Brief) -> wire.Reply:
        try:
            run = self.run if self.run and same_run(self.run.brief, brief) else self._join(brief)
            run.rebrief(brief)
        except FlareError as error:
            if not self.stay or isinstance(error, TransientError):
                raise
            log.error("%s This device waits for the next run.", error)
            refusal = wire.Reply(failure=wire.Failure(text=printable(str(error))))
            self._refusals = {brief_id(brief): refusal}
            return refusal
        # The device picks the tickets, so that no request of an earlier session can match.
        self._ticket, self._unsaved = self.tickets.getrandbits(32), True
        status = wire.Status(
            ticket=self._ticket,
            round=run.replica.round,
            whole=run.whole,
            exports=self.export is not None,
            task_digest=run.learner.task_digest,
            identity=self.identity,
            name=self.name if self.identity else "",
        )
        return wire.Reply(status=status)

    def _join(self, brief: wire.Brief) -> RunState:
        self.save()
        self.run = None  # Frees the last run's memory.
        self._unit = privacy_unit(brief)
        try:
            layout_in(brief)  # One that cannot be read is refused before a model is built.
            learner = self.open_learner(brief, settings := settings_in(brief))
            learner = self.protection.protect(learner, settings, brief.run, self.store.folder)
        except FlareError:
            raise
        except Exception as error:
            log.exception("The model could not be built.")
            raise FlareError(f"The model could not be built: {error!r}.") from error
        processor = learner.weights.processor
        run = RunState(brief, learner, lambda size: self.allocate(size, processor))
        self._ticket = self.store.restore(run)
        self.run = run
        return run
