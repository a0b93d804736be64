"""A gateway's end of its trunk, with no socket and no clock."""

import logging
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, cast

from google.protobuf.message import DecodeError

from flare_common.protocol.link import Timing
from flare_common.protocol.wire import broker_pb2 as wire
from flare_common.protocol.wire.link_pb2 import Refusal
from flare_server.fleet.register import Claim, Contact
from flare_server.gateway.broker.pieces import Cache
from flare_server.gateway.broker.run_end import RUN
from flare_server.gateway.broker.trunk import CHUNK_BYTES, VERSION, Trunk, farewell
from flare_server.gateway.orders import Orders, Reports

log = logging.getLogger(__name__)


class Streams(Orders, Protocol):
    """What holds the devices."""

    def report_to(self, reports: Reports | None) -> None: ...


class GatewayEnd:
    """Calls for a run until one answers, then passes reports to it and orders from it."""

    def __init__(self, name: str, timing: Timing, now: float) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Called when something may be due."""
        self.number = secrets.randbits(63)
        self.run_heard = now
        self._name, self._timing = name, timing
        self._streams: Streams | None = None
        self._epoch = 0
        self._other_version = 0
        self._seats: list[int] = []
        self._frames: list[bytes] = []
        self._size = 0
        """Of those answers, which wait for the next batch."""
        self._call_anew(now)

    @property
    def linked(self) -> bool:
        return bool(self._trunk.header.run)

    @property
    def flushed(self) -> bool:
        return self._trunk.flushed and not self._seats

    def serve(self, streams: Streams | None, now: float) -> None:
        self._streams = streams
        self._call_anew(now)

    def take(self, data: bytes, now: float) -> None:
        try:
            envelope = wire.Envelope.FromString(data)
        except DecodeError:
            return
        header = self._trunk.header
        if envelope.version != VERSION:
            self._refuse_version(envelope.version)
            return
        if envelope.epoch != self._epoch or (self.linked and envelope.run != header.run):
            return
        if envelope.closed:
            if self.linked:
                self._lose_run("has gone", now)
            return
        self.run_heard = now
        if not self.linked:
            header.run, header.name = envelope.run, ""
            if self._streams:
                log.info("Serving a run.")
                self._streams.report_to(self)
        try:
            for message in self._trunk.take(envelope, now):
                if self._streams:
                    self._obey(self._streams, wire.Order.FromString(message))
        except (DecodeError, ValueError, LookupError, StopIteration):
            self._lose_run("sent something unreadable", now)
        self.wake()

    def due(self, now: float) -> list[tuple[str, bytes]]:
        """What to publish, each with the last word of its subject."""
        if self.linked and self._trunk.is_silent(now):
            self._lose_run("has fallen silent", now)
        self._write_answers()
        return [(RUN, envelope) for envelope in self._trunk.due(now)]

    def farewells(self) -> list[tuple[str, bytes]]:
        return [(RUN, farewell(self._trunk.header))]

    def claim(self, seat: int, claim: Claim, process: int) -> None:
        hashes = {"secret_hash": claim.secret_hash, "token_hash": claim.token_hash}
        said = wire.Claim(name=claim.name, process=process, **hashes)
        self._write(wire.Report(seat=seat, claim=said))

    def received(self, frames: Iterable[tuple[int, bytes]]) -> None:
        for seat, frame in frames:
            self._seats.append(seat)
            self._frames.append(frame)
            self._size += len(frame)
            if self._size >= CHUNK_BYTES:
                self._write_answers()
        self.wake()

    def alive(self, seat: int) -> None:
        self._write(wire.Report(seat=seat, alive=True))

    def left(self, seat: int) -> None:
        self._write(wire.Report(seat=seat, left=True))

    def heard(self, contacts: Mapping[str, Contact]) -> None:
        said = (wire.Contact(identity=who, **news._asdict()) for who, news in contacts.items())
        self._write(wire.Report(contacts=wire.Contacts(all=said)))

    def _obey(self, streams: Streams, order: wire.Order) -> None:
        match order.WhichOneof("kind"):
            case "frames":
                streams.send(self._cache.unpack(order.frames))
            case "keep":
                self._cache[order.keep.number] = order.keep.data
            case "admit":
                streams.admit(order.seat, order.left_out)
            case "drop":
                streams.drop(order.seat, cast(Refusal.Reason, order.drop) or None)
            case "probe":
                streams.probe(order.seat)
            case "frame_limit":
                streams.limit_frames(order.frame_limit)

    def _write(self, report: wire.Report) -> None:
        self._write_answers()  # A device's last answer must come before its leaving.
        self._trunk.write(report.SerializeToString())
        self.wake()

    def _write_answers(self) -> None:
        if self._seats:
            answers = wire.Answers(seats=self._seats, frames=self._frames)
            self._trunk.write(wire.Report(answers=answers).SerializeToString())
            self._seats, self._frames, self._size = [], [], 0

    def _refuse_version(self, version: int) -> None:
        if version != self._other_version:
            older = "this gateway" if version > VERSION else "the server"
            log.error("The run speaks another version. Upgrade flare-fl on %s.", older)
        self._other_version = version

    def _lose_run(self, why: str, now: float) -> None:
        log.warning("The run %s. Its devices stay connected, and wait for the next.", why)
        self._call_anew(now)

    def _call_anew(self, now: float) -> None:
        self._epoch += 1
        header = wire.Envelope(
            version=VERSION, gateway=self.number, epoch=self._epoch, name=self._name
        )
        self._trunk, self._cache = Trunk(header, self._timing, now), Cache()
        self._seats, self._frames, self._size = [], [], 0
        if self._streams:
            self._streams.report_to(None)
        self.wake()
