"""The run's end of its trunks, with no socket and no clock."""

import logging
import secrets
from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from flare_common.errors import printable
from flare_common.protocol.link import NAME_LENGTH, Timing
from flare_common.protocol.wire import broker_pb2 as wire
from flare_common.protocol.wire.link_pb2 import Refusal
from flare_server.fleet.register import Claim, Contact
from flare_server.gateway.broker.pieces import Packer
from flare_server.gateway.broker.trunk import VERSION, Trunk, farewell
from flare_server.gateway.directory import Directory
from flare_server.transport import GatewayState

log = logging.getLogger(__name__)

RUN = "run"
"""The last word of the run's subject. A gateway's is its number."""
_MOST_REMEMBERED = 100


class _Remote:
    """A gateway in another process: orders go into its trunk, and reports come out."""

    def __init__(
        self, name: str, trunk: Trunk, directory: Directory, wake: Callable[[], None]
    ) -> None:
        self.name, self.trunk = name, trunk
        self._packer, self._wake = Packer(), wake
        self.desk = directory.open(self)

    def admit(self, seat: int, left_out: bool) -> None:
        self._write(wire.Order(seat=seat, admit=True, left_out=left_out))

    def drop(self, seat: int, refusal: Refusal.Reason | None) -> None:
        self._write(wire.Order(seat=seat, drop=refusal or 0))

    def probe(self, seat: int) -> None:
        self._write(wire.Order(seat=seat, probe=True))

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        for order in self._packer.pack(frames):
            self._write(order)

    def limit_frames(self, size: int) -> None:
        self._write(wire.Order(frame_limit=size))

    def hear(self, report: wire.Report) -> None:
        match report.WhichOneof("kind"):
            case "answers":
                self.desk.received(zip(report.answers.seats, report.answers.frames, strict=True))
            case "claim":
                said = report.claim
                claim = Claim(said.secret_hash, said.name, said.token_hash)
                self.desk.claim(report.seat, claim, said.process)
            case "alive":
                self.desk.alive(report.seat)
            case "left":
                self.desk.left(report.seat)
            case "contacts":
                self.desk.heard({c.identity: _contact(c) for c in report.contacts.all})

    def _write(self, order: wire.Order) -> None:
        self.trunk.write(order.SerializeToString())
        self._wake()


class RunEnd:
    """Takes on each gateway that calls, and lets go of those that leave or fall silent."""

    def __init__(self, directory: Directory, timing: Timing) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Called when something may be due."""
        self._directory, self._timing = directory, timing
        self._remotes: dict[int, _Remote] = {}
        self._farewells: list[tuple[str, bytes]] = []
        self._gone: dict[str, GatewayState] = {}

    @property
    def flushed(self) -> bool:
        return all(remote.trunk.flushed for remote in self._remotes.values())

    def states(self) -> list[GatewayState]:
        """Any thread may ask."""
        serving = {
            remote.name: GatewayState(
                name=remote.name, state="serving", devices=len(remote.desk.seats)
            )
            for remote in list(self._remotes.values())
        }
        return [state for _, state in sorted((self._gone | serving).items())]

    def take(self, data: bytes, now: float) -> None:
        try:
            envelope = wire.Envelope.FromString(data)
        except DecodeError:
            return
        if remote := self._remote_of(envelope, now):
            try:
                for message in remote.trunk.take(envelope, now):
                    remote.hear(wire.Report.FromString(message))
            except (DecodeError, ValueError):
                self._let_go(remote, "lost", "sent something unreadable")
            if envelope.closed and envelope.gateway in self._remotes:
                self._let_go(remote, "stopped", "has stopped")
        self.wake()

    def due(self, now: float) -> list[tuple[str, bytes]]:
        """What to publish, each with the last word of its subject."""
        for remote in [r for r in self._remotes.values() if r.trunk.is_silent(now)]:
            self._let_go(remote, "lost", "has fallen silent")
        due, self._farewells = self._farewells, []
        for gateway, remote in self._remotes.items():
            due += [(str(gateway), envelope) for envelope in remote.trunk.due(now)]
        return due

    def farewells(self) -> list[tuple[str, bytes]]:
        return [(str(gateway), farewell(r.trunk.header)) for gateway, r in self._remotes.items()]

    def _remote_of(self, envelope: wire.Envelope, now: float) -> _Remote | None:
        """The gateway whose present trunk this belongs to, which may be a new one."""
        known = self._remotes.get(envelope.gateway)
        if known and envelope.epoch > known.trunk.header.epoch:
            self._let_go(known, "lost", "has started afresh")
        elif known and envelope.epoch < known.trunk.header.epoch:
            return None
        elif known and envelope.run in (0, known.trunk.header.run):
            return known
        if envelope.run or envelope.closed or envelope.version != VERSION:
            self._farewells.append((str(envelope.gateway), farewell(envelope)))
            return None
        header = wire.Envelope(version=VERSION, gateway=envelope.gateway, epoch=envelope.epoch)
        header.run = secrets.randbits(63) + 1
        name = printable(envelope.name, 2 * NAME_LENGTH)
        remote = _Remote(name, Trunk(header, self._timing, now), self._directory, self.wake)
        self._remotes[envelope.gateway] = remote
        log.info("The gateway %s has joined.", name)
        return remote

    def _let_go(self, remote: _Remote, state: str, why: str) -> None:
        level = logging.INFO if state == "stopped" else logging.WARNING
        log.log(
            level, "The gateway %s %s. It had %d devices.", remote.name, why, len(remote.desk.seats)
        )
        del self._remotes[remote.trunk.header.gateway]
        gone = self._gone | {remote.name: GatewayState(name=remote.name, state=state, devices=0)}
        self._gone = dict(list(gone.items())[-_MOST_REMEMBERED:])
        self._directory.close(remote.desk)


def _contact(said: wire.Contact) -> Contact:
    software = said.software if said.HasField("software") else None
    return Contact(said.time, software, said.pack if said.HasField("pack") else None)
