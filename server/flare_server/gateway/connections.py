"""A gateway's streams, and who is on each. Everything here runs on the gateway's event loop."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from flare_common.errors import printable
from flare_common.protocol import link
from flare_common.protocol.wire.link_pb2 import Down, Hello, Refusal, Up
from flare_server.fleet.contacts import Contacts
from flare_server.fleet.register import Claim, Credentials, Refused, identity_of
from flare_server.gateway.few_warnings import FewWarnings
from flare_server.gateway.grpc_server import Call, Closed
from flare_server.gateway.orders import Reports
from flare_server.gateway.stream import Stream

log = logging.getLogger(__name__)

_SEATS = count(1)


@dataclass(frozen=True, slots=True)
class Limits:
    """How much a gateway takes on."""

    devices: int = 10_000
    """Present at once."""
    strangers: int = 1_000
    """Streams that owe a hello, the oldest giving way; and as many hellos waiting their turn."""
    joins: float = 500
    """Hellos checked each second. The others wait their turn."""


LIMITS = Limits()


@dataclass(slots=True, eq=False)
class _Presence:
    """One device process. It outlasts a stream as long as nothing in flight is lost."""

    seat: int
    claim: Claim
    process: int
    stream: Stream | None
    verdict: asyncio.Event | None
    """None once it has been admitted."""
    software: str
    left_out: bool = False
    deadline: float = math.inf
    """When its silence means that it has left."""
    unanswered: int = 0
    unwanted: int = 0
    """Of those, the ones that were asked before the gateway last lost its run."""
    held: list[bytes] = field(default_factory=list)
    """Requests that came while it was resting without a stream."""
    probe: asyncio.TimerHandle | None = None


class Connections:
    """Holds devices' streams and takes the run's orders. It keeps nothing that must last."""

    def __init__(
        self, credentials: Credentials | None, timing: link.Timing, limits: Limits, room: int
    ) -> None:
        """`room` is how many connections the process can hold."""
        self.credentials = credentials
        self._reports: Reports | None = None
        self._frame_limit = 0
        self._contacts = Contacts()
        self._timing = timing
        self._limits = limits
        self._crowded_at = 0.9 * room
        self._seats: dict[int, _Presence] = {}
        self._admitted: dict[bytes, _Presence] = {}
        """By the hash of their secrets."""
        self._strangers: dict[Stream, None] = {}
        self._queued = 0
        self._next_join = 0.0
        self._warn = FewWarnings(log)

    def report_to(self, reports: Reports | None) -> None:
        """Start afresh with a run, or do without one. The devices keep their streams."""
        self._reports = reports
        for presence in self._seats.values():
            presence.unwanted, presence.held = presence.unanswered, []
            if reports:
                reports.claim(presence.seat, presence.claim, presence.process)

    def admit(self, seat: int, left_out: bool) -> None:
        if (presence := self._seats.get(seat)) is None:
            return
        presence.left_out = left_out
        if presence.verdict and presence.stream:
            self._admitted[presence.claim.secret_hash] = presence
            presence.verdict.set()
            presence.verdict = None
            self._welcome(presence, presence.stream, presence.software)

    def drop(self, seat: int, refusal: Refusal.Reason | None) -> None:
        if presence := self._seats.get(seat):
            self._remove(presence, refusal)

    def probe(self, seat: int) -> None:
        if (presence := self._seats.get(seat)) is None or presence.probe:
            return
        if presence.stream is None:
            self._remove(presence)
        else:
            presence.stream.write(Down(probe=True))
            later = asyncio.get_running_loop().call_later
            presence.probe = later(self._timing.probe, self._remove, presence)

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        for seat, frame in frames:
            if (presence := self._seats.get(seat)) is None:
                continue
            if presence.stream is None:
                presence.held.append(frame)
            else:
                presence.unanswered += 1
                presence.stream.write(frame)

    def limit_frames(self, size: int) -> None:
        self._frame_limit = size

    async def serve(self, call: Call) -> None:
        """The gRPC handler. Only its return ends a stream, so the reading is a separate task."""
        stream = Stream(call)
        reader = asyncio.create_task(self._converse(stream))
        try:
            await stream.ended.wait()
            await stream.finish(self._timing.probe)
        finally:
            stream.end()
            reader.cancel()

    async def watch(self) -> None:
        """Drop the silent, for as long as the gateway runs."""
        while True:
            await asyncio.sleep(sweep_interval(self._timing))
            if len(self._seats) >= self._crowded_at:
                self._crowded_at = math.inf
                log.warning(
                    "%d devices nearly use up this process's open files, and more may not get in. "
                    "Raise the limit, with 'ulimit -n' or systemd's LimitNOFILE.",
                    len(self._seats),
                )
            now = time.monotonic()
            for presence in [p for p in self._seats.values() if p.deadline < now]:
                self._remove(presence, Refusal.SILENT)
            self._report_contacts()

    async def close(self, patience: float) -> None:
        """Let queued frames out, then end every stream in a way that makes its device retry."""
        streams = [p.stream for p in self._seats.values() if p.stream is not None]
        deadline = time.monotonic() + patience
        while any(stream.writing for stream in streams) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._report_contacts(even_early=True)
        self._reports = None
        for stream in self._strangers:
            stream.end()
        for presence in list(self._seats.values()):
            self._remove(presence)
        self._limits = replace(self._limits, devices=0)  # For those who are still in line.

    def _report_contacts(self, even_early: bool = False) -> None:
        if self._reports and (contacts := self._contacts.take(even_early)):
            self._reports.heard(contacts)

    async def _converse(self, stream: Stream) -> None:
        presence, who = None, stream.peer
        try:
            hello = await self._hear_hello(stream)
            who = f"'{hello.name}' at {stream.peer}"
            # Here the newest gives way, so that a crowd still gets through, a few at a time.
            if self._queued >= self._limits.strangers:
                raise Refused(Refusal.BUSY)
            self._queued += 1
            try:
                await self._take_turn()
                presence = self._seat(stream, hello)
                if verdict := presence.verdict:
                    async with asyncio.timeout(self._timing.patience):
                        await verdict.wait()
            except TimeoutError:
                raise Refused(Refusal.BUSY) from None
            finally:
                self._queued -= 1
            await self._listen(stream, presence)
        except Refused as refusal:
            self._warn("Refused %s: %s.", who, refusal)
            stream.end(refusal.reason)
        except (Closed, TimeoutError):
            pass
        finally:
            stream.end()
            if presence is not None and presence.stream is stream:
                self._remove(presence)

    async def _hear_hello(self, stream: Stream) -> Hello:
        if len(self._strangers) >= self._limits.strangers:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.end(Refusal.BUSY)
        self._strangers[stream] = None
        try:
            async with asyncio.timeout(self._timing.patience):
                message = await stream.read()
                if message.challenge:
                    stream.write(Down(proof=self.credentials.proof if self.credentials else b""))
                    message = await stream.read()
                return _checked_hello(message)
        finally:
            self._strangers.pop(stream, None)

    async def _take_turn(self) -> None:
        now = time.monotonic()
        self._next_join = max(self._next_join, now) + 1 / self._limits.joins
        await asyncio.sleep(self._next_join - now)

    def _seat(self, stream: Stream, hello: Hello) -> _Presence:
        claim = Claim.of(hello.secret, hello.name, hello.token)
        known = self._admitted.get(claim.secret_hash)
        if known and known.process == hello.process and not known.unanswered:
            # Nothing was lost, so the run need not hear of it.
            if known.stream is not None:
                known.stream.end()
            self._show_alive(known)
            self._welcome(known, stream, hello.software)
            return known
        if known is None and len(self._seats) >= self._limits.devices:
            raise Refused(Refusal.FULL)
        seat = next(_SEATS)
        presence = _Presence(seat, claim, hello.process, stream, asyncio.Event(), hello.software)
        self._seats[seat] = presence
        if self._reports:
            self._reports.claim(seat, claim, hello.process)
        return presence

    def _welcome(self, presence: _Presence, stream: Stream, software: str) -> None:
        stream.write(Down(welcome=True, left_out=presence.left_out))
        self._contacts.note(presence.claim.identity, software)
        presence.stream, presence.software = stream, ""
        self._expect(presence)
        held, presence.held = presence.held, []
        self.send((presence.seat, frame) for frame in held)

    async def _listen(self, stream: Stream, presence: _Presence) -> None:
        frames, identity = link.Reassembler(), presence.claim.identity
        while True:
            message = await stream.read()
            rest = 0
            match message.WhichOneof("kind"):
                case "frame" | "part" as kind:
                    if not presence.unanswered or (kind == "part" and len(message.part) < 1024):
                        raise Refused(Refusal.MALFORMED)
                    try:
                        frame = frames.add(message, self._frame_limit)
                    except OverflowError:
                        raise Refused(Refusal.TOO_LARGE) from None
                    if frame is not None:
                        self._pass_on(presence, frame)
                        frame, rest = None, min(message.rest, link.LONGEST_REST)
                    elif stream.heard - stream.spoke > self._timing.patience / 2:
                        stream.write(Down())  # Its heartbeat may be stuck behind this upload.
                case None:
                    if not stream.writing:
                        stream.write(Down())
                case "here":
                    self._show_alive(presence)
                case _:
                    raise Refused(Refusal.MALFORMED)
            self._expect(presence, rest)
            self._contacts.note(identity, pack=message.pack if message.HasField("pack") else None)
            if message.leaving:
                if rest and not presence.unanswered:
                    presence.stream = None
                    self._show_alive(presence)
                return

    def _pass_on(self, presence: _Presence, frame: bytes) -> None:
        presence.unanswered -= 1
        if presence.unwanted:
            presence.unwanted -= 1
        elif self._reports:
            self._reports.received([(presence.seat, frame)])

    def _show_alive(self, presence: _Presence) -> None:
        if presence.probe:
            presence.probe.cancel()
            presence.probe = None
            if self._reports:
                self._reports.alive(presence.seat)

    def _expect(self, presence: _Presence, rest: float = 0) -> None:
        silence = rest + self._timing.heartbeat + self._timing.patience
        presence.deadline = time.monotonic() + silence

    def _remove(self, presence: _Presence, refusal: Refusal.Reason | None = None) -> None:
        if self._seats.pop(presence.seat, None) is None:
            return
        name, stream, presence.stream = presence.claim.name, presence.stream, None
        if self._admitted.get(presence.claim.secret_hash) is presence:
            del self._admitted[presence.claim.secret_hash]
        if stream is not None:
            stream.end(refusal)
        if refusal is not None and stream and presence.verdict:
            self._warn("Refused '%s' at %s: %s.", name, stream.peer, Refused(refusal))
        elif refusal is not None:
            self._warn("Dropped '%s': %s.", name, Refused(refusal))
        if self._reports:
            self._reports.left(presence.seat)


def sweep_interval(timing: link.Timing) -> float:
    """How often the silent and the revoked are looked for."""
    return min(1, timing.probe / 4)


def _checked_hello(message: Up) -> Hello:
    if not message.HasField("hello"):
        raise Refused(Refusal.MALFORMED)
    hello = message.hello
    if hello.version != link.WIRE_VERSION:
        raise Refused(Refusal.VERSION)
    if len(hello.secret) != link.SECRET_BYTES:
        raise Refused(Refusal.MALFORMED)
    hello.name = printable(hello.name, link.NAME_LENGTH) or identity_of(hello.secret)
    return hello
