"""Who is on which stream. Everything here runs on the gateway's event loop."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from flare_common.errors import FlareError, printable
from flare_common.protocol import link
from flare_common.protocol.wire.link_pb2 import Down, Hello, Refusal, Up
from flare_server.fleet.contacts import Contacts
from flare_server.fleet.register import Contact, Fleet, Refused, identity_of
from flare_server.gateway.stream import Closed, Context, Stream
from flare_server.transport import Event, Joined, Left, Received, Revoked

log = logging.getLogger(__name__)

_WARNINGS_A_SWEEP = 5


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


@dataclass(slots=True)
class _Presence:
    """One device process. It outlasts a stream as long as nothing in flight is lost."""

    joined: Joined
    process: int
    chosen: bool
    """The run hears of it. One that lacks the run's label stays connected, which is cheapest."""
    stream: Stream | None = None
    deadline: float = 0
    """When its silence means that it has left."""
    unanswered: int = 0
    held: list[bytes] = field(default_factory=list)
    """Requests that came while it was resting without a stream."""
    probe: asyncio.Future[bool] | None = None

    def settle_probe(self, alive: bool) -> None:
        if self.probe is not None:
            self.probe.set_result(alive)
            self.probe = None


class Connections:
    """Admits devices, and turns their streams into a transport's events."""

    def __init__(
        self,
        fleet: Fleet | None,
        timing: link.Timing,
        limits: Limits,
        room: int,
        label: str | None = None,
    ) -> None:
        """`room` is how many connections the process can hold."""
        self.frame_limit = 1 << 20
        self._fleet, self._label = fleet, label
        self._contacts = Contacts()
        self.credentials = fleet.credentials() if fleet else None
        self._timing = timing
        self._limits = limits
        self._crowded_at = 0.9 * room
        self._deliver: Callable[[Event], None] = lambda event: None
        self._present: dict[int, _Presence] = {}
        self._strangers: dict[Stream, None] = {}
        self._reported_revoked: set[str] = set()
        self._registrar = ThreadPoolExecutor(1, "registrar")
        self._queued = 0
        self._next_join = 0.0
        self._warnings = 0

    def attach(self, deliver: Callable[[Event], None]) -> None:
        self._deliver = deliver
        self._reported_revoked.clear()
        for presence in self._present.values():
            if presence.chosen:
                deliver(presence.joined)

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        for node, frame in frames:
            if (presence := self._present.get(node)) is None:
                continue
            if presence.stream is None:
                presence.held.append(frame)
            else:
                presence.unanswered += 1
                presence.stream.write(frame)

    async def serve(self, _requests: object, context: Context) -> None:
        """The gRPC handler. Only its return ends a stream, so the reading is a separate task."""
        stream = Stream(context)
        reader = asyncio.create_task(self._converse(stream))
        try:
            await stream.ended.wait()
            await stream.finish(self._timing.probe)
        finally:
            stream.end()
            reader.cancel()

    async def watch(self) -> None:
        """Drop the silent, the revoked and the relabelled, for as long as the gateway runs."""
        while True:
            await asyncio.sleep(min(1, self._timing.probe / 4))
            self._warnings = 0
            if len(self._present) >= self._crowded_at:
                self._crowded_at = math.inf
                log.warning(
                    "%d devices nearly use up this process's open files, and more may not get in. "
                    "Raise the limit, with 'ulimit -n' or systemd's LimitNOFILE.",
                    len(self._present),
                )
            now = time.monotonic()
            for presence in [p for p in self._present.values() if p.deadline < now]:
                self._remove(presence, Refusal.SILENT)
            await self._keep_register(self._contacts.take())
            if self._fleet is None:
                continue
            try:
                revoked = await asyncio.to_thread(self._fleet.revoked)
            except FlareError as error:
                self._warn("Cannot check for revoked devices. %s", error)
                continue
            for identity in revoked:
                if outcast := self._present.get(_node(identity)):
                    self._remove(outcast, Refusal.REVOKED)
                if outcast or identity not in self._reported_revoked:
                    self._deliver(Revoked(_node(identity), identity))
            self._reported_revoked = revoked

    async def _keep_register(self, contacts: dict[str, Contact]) -> None:
        if self._fleet is None:
            return
        seated = list(self._present.values())
        try:
            await asyncio.to_thread(self._fleet.record, contacts)
            if self._label:
                labelled = await asyncio.to_thread(self._fleet.labelled, self._label)
                for presence in seated:
                    if presence.chosen != (presence.joined.identity in labelled):
                        self._remove(presence)  # It dials again, and is seated anew.
        except FlareError as error:
            self._warn("Cannot bring the fleet's register up to date. %s", error)

    async def close(self, patience: float) -> None:
        """Let queued frames out, then end every stream in a way that makes its device retry."""
        streams = [p.stream for p in self._present.values() if p.stream is not None]
        deadline = time.monotonic() + patience
        while any(stream.writing for stream in streams) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._deliver = lambda event: None
        for stream in (*streams, *self._strangers):
            stream.end()
        self._limits = replace(self._limits, devices=0)  # For those who are still in line.
        await self._keep_register(self._contacts.take(even_early=True))

    async def _converse(self, stream: Stream) -> None:
        presence, who = None, stream.peer
        try:
            hello = await self._hear_hello(stream)
            who = f"'{hello.name}' at {stream.peer}"
            presence = await self._seat(stream, hello, await self._admit(hello))
            await self._listen(stream, presence)
        except Refused as refusal:
            self._warn("Refused %s: %s.", who, refusal)
            stream.end(refusal.reason)
        except FlareError as error:
            self._warn("Cannot admit %s. %s", who, error)
            stream.end(Refusal.BUSY)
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

    async def _admit(self, hello: Hello) -> bool:
        """Returns whether the run takes this device."""
        # Here the newest gives way, so that a crowd still gets through, a few at a time.
        if self._queued >= self._limits.strangers:
            raise Refused(Refusal.BUSY)
        now = time.monotonic()
        self._next_join = max(self._next_join, now) + 1 / self._limits.joins
        self._queued += 1
        try:
            await asyncio.sleep(self._next_join - now)
            if self._fleet is None:
                return True
            labels = await asyncio.get_running_loop().run_in_executor(
                self._registrar, self._fleet.admit, hello.secret, hello.name, hello.token
            )
            return self._label is None or self._label in labels
        finally:
            self._queued -= 1

    async def _seat(self, stream: Stream, hello: Hello, chosen: bool) -> _Presence:
        identity = identity_of(hello.secret)
        node = _node(identity)
        while (rival := self._present.get(node)) and rival.process != hello.process:
            if await self._is_alive(rival):
                raise Refused(Refusal.CLONE)
            self._remove(rival)
        presence = self._present.get(node)
        if presence is None and len(self._present) >= self._limits.devices:
            raise Refused(Refusal.FULL)
        if presence is not None and presence.stream is not None:
            presence.stream.end()
            presence.stream = None
            presence.settle_probe(alive=True)
        if presence is not None and presence.chosen != chosen:
            self._remove(presence)
            presence = None
        stream.write(Down(welcome=True, left_out=not chosen))
        self._contacts.note(identity, hello.software)
        if presence is None or presence.unanswered:
            presence = self._present[node] = _Presence(
                Joined(node, identity, hello.name), hello.process, chosen
            )
            if chosen:
                self._deliver(presence.joined)
        presence.stream = stream
        self._expect(presence)
        held, presence.held = presence.held, []
        self.send((node, frame) for frame in held)
        return presence

    async def _is_alive(self, presence: _Presence) -> bool:
        """Tell a clone's original from the dead stream of a device that has restarted."""
        if presence.stream is None:
            return False
        if presence.probe is None:
            presence.probe = asyncio.get_running_loop().create_future()
            presence.stream.write(Down(probe=True))
        probe = presence.probe
        await asyncio.wait([probe], timeout=self._timing.probe)
        return probe.done() and probe.result()

    async def _listen(self, stream: Stream, presence: _Presence) -> None:
        frames = link.Reassembler()
        while True:
            message = await stream.read()
            rest = 0
            match message.WhichOneof("kind"):
                case "frame" | "part" as kind:
                    if not presence.unanswered or (kind == "part" and len(message.part) < 1024):
                        raise Refused(Refusal.MALFORMED)
                    try:
                        frame = frames.add(message, self.frame_limit)
                    except OverflowError:
                        raise Refused(Refusal.TOO_LARGE) from None
                    if frame is not None:
                        presence.unanswered -= 1
                        self._deliver(Received(presence.joined.node, frame))
                        frame, rest = None, min(message.rest, link.LONGEST_REST)
                    elif stream.heard - stream.spoke > self._timing.patience / 2:
                        stream.write(Down())  # Its heartbeat may be stuck behind this upload.
                case None:
                    if not stream.writing:
                        stream.write(Down())
                case "here":
                    presence.settle_probe(alive=True)
                case _:
                    raise Refused(Refusal.MALFORMED)
            self._expect(presence, rest)
            pack = message.pack if message.HasField("pack") else None
            self._contacts.note(presence.joined.identity or "", pack=pack)
            if message.leaving:
                if rest and not presence.unanswered:
                    presence.stream = None
                    presence.settle_probe(alive=True)
                return

    def _expect(self, presence: _Presence, rest: float = 0) -> None:
        silence = rest + self._timing.heartbeat + self._timing.patience
        presence.deadline = time.monotonic() + silence

    def _remove(self, presence: _Presence, refusal: Refusal.Reason | None = None) -> None:
        if self._present.get(presence.joined.node) is not presence:
            return
        del self._present[presence.joined.node]
        presence.settle_probe(alive=False)
        if presence.stream is not None:
            presence.stream.end(refusal)
            presence.stream = None
        if refusal is not None:
            self._warn("Dropped '%s': %s.", presence.joined.name, Refused(refusal))
        if presence.chosen:
            self._deliver(Left(presence.joined.node))

    def _warn(self, text: str, *values: object) -> None:
        """Strangers must not be able to fill the log."""
        self._warnings += 1
        if self._warnings <= _WARNINGS_A_SWEEP:
            log.warning(text, *values)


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


def _node(identity: str) -> int:
    # Flower keeps 0 and 1 for its own use.
    return int(identity, 16) + 2
