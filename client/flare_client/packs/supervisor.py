"""Answers the server until a task is fetched and checked, and then passes frames to its worker."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError

from flare_client.link.responder import Answer
from flare_client.options import Options
from flare_client.packs.shelf import Shelf
from flare_client.packs.worker import SAVE_SECONDS, Died, Worker
from flare_common.console.progress import Meter
from flare_common.console.units import format_size
from flare_common.errors import FlareError, TransientError, WrongServerError, printable
from flare_common.packs.keys import fingerprint, read_public_key
from flare_common.privacy.disclosure import privacy_unit, withhold
from flare_common.protocol.greeting import brief_id, greeting_in, read_request
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.storage.files import replacing

log = logging.getLogger(__name__)

MOST_DEATHS = 3
FORGET_SECONDS = 3600.0
"""Deaths count for this long, and a task that was refused then gets another trial."""
_EMPTY = wire.Empty()


class Supervisor:
    """Keeps the link through whatever a task does. It loads neither a task nor torch."""

    def __init__(
        self, options: Options, stop: threading.Event, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._options, self._stop, self._clock = options, stop, clock
        self._shelf = Shelf(options.state_folder, {*map(read_public_key, options.trust)})
        self._brief_file = self._shelf.folder / "brief"
        self._brief = wire.Brief()
        with suppress(OSError, DecodeError):  # The server then sends it again.
            self._brief = wire.Brief.FromString(self._brief_file.read_bytes())
        self._greeted_for: bytes | None = None
        self._worker: Worker | None = None
        self._joined = False
        """The worker has passed its trial, so it may have something to save."""
        self._title = ""
        self._deaths: deque[float] = deque(maxlen=MOST_DEATHS)
        self._refusal: tuple[str, float] | None = None
        self._meter = Meter(log)

    def overhear(self, frame: bytes) -> None:
        """Called on the link's thread, so that a task that hangs gives way to the next run."""
        if greeting := greeting_in(frame):
            self._greeted_for = greeting.brief

    def answer(self, frame: bytes) -> Answer:
        answer = self._answer(frame)
        if not (privacy_unit(self._brief) or self._options.max_epsilon):
            return answer
        withhold(reply := wire.Reply.FromString(answer.frame))  # It may quote the task's errors.
        return replace(answer, frame=reply.SerializeToString())

    def _answer(self, frame: bytes) -> Answer:
        request = wire.Request()
        try:
            read_request(frame, request)
            match request.WhichOneof("job"):
                case "greeting" if request.greeting.brief != brief_id(self._brief):
                    return _saying(request, wire.Reply(unbriefed=_EMPTY))
                case "greeting" | "brief" | "pack_part":
                    return self._begin_session(request)
                case _:
                    return self._pass_on(request, frame)
        except TransientError:
            raise
        except (FlareError, DecodeError) as error:
            text, wrong_server = printable(str(error)), isinstance(error, WrongServerError)
        if wrong_server or not self._options.stay:
            return replace(_failing(request, text), fatal=text, wrong_server=wrong_server)
        log.error("%s This device waits for the next run.", text)
        self.dismiss_worker()
        self._refusal = text, self._clock() + FORGET_SECONDS
        return _failing(request, text)

    def idle(self) -> None:
        """The worker keeps its own time."""

    def close(self) -> None:
        """Bring the state and the export up to date, or raise."""
        if error := self.dismiss_worker():
            raise error

    def dismiss_worker(self) -> FlareError | None:
        worker, self._worker, joined, self._joined = self._worker, None, self._joined, False
        return worker.stop(SAVE_SECONDS if joined else 0) if worker else None

    def _begin_session(self, request: wire.Request) -> Answer:
        if request.HasField("brief") and request.brief != self._brief:
            self._change_to(request.brief)
        if self._refusal and self._clock() < self._refusal[1]:
            return _failing(request, self._refusal[0])
        if self._worker is None and (offset := self._download(request)) is not None:
            return _saying(request, wire.Reply(wants_pack=offset))
        return self._join(request)

    def _change_to(self, brief: wire.Brief) -> None:
        if error := self.dismiss_worker():
            log.warning("%s", error)
        with replacing(self._brief_file) as draft:
            draft.write_bytes(brief.SerializeToString())
        self._brief, self._refusal = brief, None
        self._deaths.clear()

    def _download(self, request: wire.Request) -> int | None:
        """The offset to ask for next, if any."""
        if not self._brief.HasField("pack"):
            return None
        offer = self._brief.pack
        if request.HasField("pack_part"):
            self._shelf.add(offer, request.pack_part)
        if offset := self._shelf.missing_from(offer):
            detail = f"{format_size(offset)} of {format_size(offer.size)}"
            self._meter.show("Downloading the task", detail, offset, offer.size)
        return offset

    def _join(self, request: wire.Request) -> Answer:
        frame = wire.Request(ticket=request.ticket, brief=self._brief).SerializeToString()
        while True:
            self._worker = self._worker or Worker(self._options, self._unpacked_task())
            try:
                answer = self._worker.ask(frame, self._overtaken)
            except Died as death:  # Tried again at once: a server that waits would not ask.
                self._note(death)
                continue
            if answer is None:
                return self._lost(request)
            self._joined = True
            return replace(answer, pack=self._title)

    def _unpacked_task(self) -> Path | None:
        self._title = ""
        if not self._brief.HasField("pack"):
            return None
        pack, task = self._shelf.take(self._brief.pack)
        self._title, size = pack.manifest.title, format_size(len(pack.data))
        log.info("Starting %s (%s), signed by %s.", self._title, size, fingerprint(pack.key))
        return task

    def _pass_on(self, request: wire.Request, frame: bytes) -> Answer:
        try:
            answer = self._worker and self._worker.ask(frame, self._overtaken)
        except Died as death:
            self._note(death)
            if request.WhichOneof("job") in ("train", "calibrate", "validate"):
                return _failing(request, f"The task's process {death}.")
            answer = None
        return answer or self._lost(request)

    def _overtaken(self) -> bool:
        return self._stop.is_set() or self._greeted_for not in (None, brief_id(self._brief))

    def _lost(self, request: wire.Request) -> Answer:
        """The server will greet this device again."""
        self.close()
        return _saying(request, wire.Reply(lost=_EMPTY))

    def _note(self, death: Died) -> None:
        self.dismiss_worker()
        log.error("The task's process %s.", death)
        self._deaths.append(now := self._clock())
        if len(self._deaths) == MOST_DEATHS and now - self._deaths[0] < FORGET_SECONDS:
            raise FlareError(
                f"The task's process has ended {MOST_DEATHS} times, and last it {death}. "
                "Try the task with 'flare-client check --task'."
            )


def _saying(request: wire.Request, reply: wire.Reply) -> Answer:
    reply.ticket = request.ticket
    return Answer(reply.SerializeToString())


def _failing(request: wire.Request, text: str) -> Answer:
    return _saying(request, wire.Reply(failure=wire.Failure(text=text)))
