"""One admitted stream on the device: requests in, answers out, and the heartbeat."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from flare_client.link.grpc_stream import GrpcStream, Lost
from flare_client.link.handshake import Rejected, WrongServer, receive
from flare_client.link.reconnect import Rest, Route
from flare_client.link.responder import Answer, Ask
from flare_common.protocol.link import LONGEST_REST, Reassembler, Timing, parts
from flare_common.protocol.wire.link_pb2 import Up


class _Unanswered(Lost):
    pass


@dataclass(frozen=True, slots=True)
class Away:
    """The device has left for a rest, and should dial again at this time on the loop's clock."""

    until: float


class Exchange:
    """All that passes on one stream after the handshake."""

    def __init__(
        self, stream: GrpcStream, ask: Ask, route: Route, timing: Timing, stay: bool
    ) -> None:
        self.answered = 0
        self._stream = stream
        self._ask = ask
        self._route = route
        self._timing = timing
        self._stay = stay
        self._now = asyncio.get_running_loop().time
        self._requests: asyncio.Queue[tuple[bytes, float]] = asyncio.Queue(maxsize=16)
        self._replanned = asyncio.Event()
        self._rest = Rest.BEAT
        self._due = self._quiet_until = self._woke = 0.0
        self._last_contact = self._now()
        self._tested = self._longest_held = 0.0
        self._outcome: Away | Answer | None = None

    async def run(self) -> Away | Answer:
        """Return when the device leaves for a rest or has given its last answer, or raise."""
        jobs = [asyncio.create_task(job()) for job in (self._listen, self._answer, self._watch)]
        try:
            done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
            errors = [job.exception() for job in jobs if job in done]
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)
        error = errors[0]
        assert error is not None
        if not isinstance(error, Lost) or isinstance(error, Rejected | WrongServer):
            raise error
        if self._stream.ended:
            if self._outcome is None:
                raise error
            return self._outcome
        route, lead = self._route, self._timing.lead
        route.dropped(self._silence(), self._rest)
        if isinstance(error, _Unanswered):
            if self._now() < self._due - 2 * lead:
                return Away(self._due - lead)  # Another would be dropped as well.
        elif route.closed(self._silence(), self._longest_held):
            left = route.rest_ends - self._now()
            if left > 2 * lead and not route.heartbeats_pay(left):
                return Away(route.rest_ends - lead)
        raise error

    def _silence(self) -> float:
        """How long the path had been idle when it was put to the test."""
        return (self._tested or self._now()) - self._last_contact

    async def _listen(self) -> NoReturn:
        frames = Reassembler()
        while True:
            message = await receive(self._stream)
            self._route.held(self._silence())
            self._longest_held = max(self._longest_held, self._silence())
            self._last_contact, self._tested = self._now(), 0.0
            match message.WhichOneof("kind"):
                case "frame" | "part":
                    try:
                        if (frame := frames.add(message)) is not None:
                            self._requests.put_nowait((frame, self._now()))
                            self._due, frame = 0, None
                    except (OverflowError, asyncio.QueueFull):
                        raise Rejected("the server sent more than a device accepts") from None
                case "probe":
                    self._stream.post(Up(here=True))
                case None:
                    continue  # It may answer a heartbeat from before the present rest.
            self._plan(Rest.BEAT)

    async def _answer(self) -> NoReturn:
        while True:
            frame, arrived = await self._requests.get()
            if self.answered:  # The first is a greeting, which ends no rest.
                self._route.rest_ends = 0
            answer = await self._ask(frame)
            self._due = due = arrived + min(answer.rest, LONGEST_REST)
            if answer.rest:
                self._route.rest_ends = due
            last_answer = bool(answer.fatal) or (answer.finished and not self._stay)
            rest = Rest.BEAT if last_answer else self._route.plan(due - self._now())
            if self._stream.draining and not last_answer:
                rest = Rest.LEAVE  # Nothing is in flight just now, so moving on loses nothing.
            for part, last in parts(answer.frame):
                message = Up(frame=part, pack=answer.pack) if last else Up(part=part)
                if last and rest is not Rest.BEAT:
                    message.rest = max(1, math.ceil(due - self._now()))
                message.leaving = last and (last_answer or rest is Rest.LEAVE)
                await self._stream.send(message)
                self._last_contact = self._now()
            self.answered += 1
            if last_answer or rest is Rest.LEAVE:
                # It stands once the server ends the stream, which shows that the answer arrived.
                self._outcome = answer if last_answer else Away(due - self._timing.lead)
            else:
                self._plan(rest)
            del frame, answer  # Either may be huge, and the next request far off.

    def _plan(self, rest: Rest) -> None:
        if rest is Rest.BEAT and self._rest is Rest.BEAT:
            return
        lead = self._timing.lead
        self._rest, self._woke = rest, self._now()
        self._quiet_until = self._due + (lead if rest is Rest.HOLD else -lead)
        self._replanned.set()

    async def _watch(self) -> NoReturn:
        """Send heartbeats, and give up on a server that does not answer one."""
        stream, timing = self._stream, self._timing
        while True:
            if self._rest is Rest.BEAT:
                due = max(min(stream.spoke, stream.heard), self._woke) + self._route.heartbeat
            else:
                due = self._quiet_until
            if self._now() < due:
                self._replanned.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await self._replanned.wait()
                continue
            # A check must leave time to dial again before the round.
            patience = timing.probe if self._rest is Rest.CHECK else timing.patience
            self._tested = self._now()
            stream.post(Up())
            try:
                async with asyncio.timeout(patience):
                    await stream.until(lambda: stream.heard >= self._tested)
            except TimeoutError:
                if self._rest is Rest.BEAT:
                    self._route.heartbeat_lost()
                raise _Unanswered("the server did not answer a heartbeat") from None
            if self._quiet_until <= self._now():  # Unless a new rest began meanwhile.
                self._plan(Rest.BEAT)
