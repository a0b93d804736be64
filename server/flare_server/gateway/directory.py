"""Which device is at which gateway. The run alone decides that, so its rules hold across them.

It has no socket, disk or clock: `registrar` brings it the register's word.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from flare_common.protocol.wire.link_pb2 import Refusal
from flare_server.fleet.register import Claim, Contact, Refused
from flare_server.gateway.orders import Orders
from flare_server.transport import Event, Joined, Left, Received, Revoked


@dataclass(slots=True, eq=False)
class Seat:
    """A device process at a gateway, from its claim until it leaves or moves."""

    desk: "Desk"
    number: int
    claim: Claim
    process: int
    node: int
    chosen: bool = False
    """The run hears of it. One that lacks the run's label stays connected, which is cheapest."""
    unanswered: int = 0
    rivals: tuple["Seat", ...] = ()
    """Other processes that claim its identity, and wait for the outcome of a probe."""

    @property
    def joined(self) -> Joined:
        return Joined(self.node, self.claim.identity, self.claim.name)

    @property
    def open(self) -> bool:
        return self.number in self.desk.seats


class Desk:
    """Takes one gateway's reports."""

    def __init__(self, directory: "Directory", orders: Orders) -> None:
        self.orders = orders
        self.seats: dict[int, Seat] = {}
        self._directory = directory

    def claim(self, seat: int, claim: Claim, process: int) -> None:
        self.seats[seat] = Seat(self, seat, claim, process, _node(claim.identity))
        self._directory.unchecked.append(self.seats[seat])
        self._directory.on_claim()

    def received(self, frames: Iterable[tuple[int, bytes]]) -> None:
        deliver, find = self._directory.deliver, self.seats.get
        for number, frame in frames:
            if (seat := find(number)) and seat.unanswered:
                seat.unanswered -= 1
                deliver(Received(seat.node, frame))

    def alive(self, seat: int) -> None:
        if original := self.seats.get(seat):
            clones, original.rivals = original.rivals, ()
            for clone in clones:
                self._directory.drop(clone, Refusal.CLONE)

    def left(self, seat: int) -> None:
        if gone := self.seats.pop(seat, None):
            self._directory.vacate(gone)

    def heard(self, contacts: Mapping[str, Contact]) -> None:
        self._directory.contacts.append(contacts)


class Directory:
    """Seats each identity once, and turns the gateways' reports into a transport's events."""

    def __init__(self, label: str | None = None) -> None:
        """With a `label`, only devices that have it are reported."""
        self.label = label
        self.deliver: Callable[[Event], None] = lambda event: None
        self.on_claim: Callable[[], None] = lambda: None
        self.unchecked: list[Seat] = []
        self.contacts: list[Mapping[str, Contact]] = []
        """Not yet in the register."""
        self.seated: dict[int, Seat] = {}
        """By node."""
        self._desks: list[Desk] = []
        self._frame_limit = 1 << 20
        self._reported_revoked: Collection[str] = ()

    def open(self, orders: Orders) -> Desk:
        """Take on a gateway."""
        self._desks.append(desk := Desk(self, orders))
        orders.limit_frames(self._frame_limit)
        return desk

    def close(self, desk: Desk) -> None:
        """Its gateway has gone, and all of its devices with it."""
        self._desks.remove(desk)
        seats, desk.seats = desk.seats, {}
        for seat in seats.values():
            self.vacate(seat)

    def attach(self, deliver: Callable[[Event], None]) -> None:
        self.deliver, self._reported_revoked = deliver, ()
        for seat in self.seated.values():
            if seat.chosen:
                deliver(seat.joined)

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        batches, find = defaultdict(list), self.seated.get
        for node, frame in frames:
            if seat := find(node):
                seat.unanswered += 1
                batches[seat.desk].append((seat.number, frame))
        for desk, batch in batches.items():
            desk.orders.send(batch)

    def limit_frames(self, size: int) -> None:
        self._frame_limit = size
        for desk in self._desks:
            desk.orders.limit_frames(size)

    def checked(self, seat: Seat, labels: Collection[str] | Refused) -> None:
        """Take the register's word on a claim."""
        if isinstance(labels, Refused):
            self.drop(seat, labels.reason)
        else:
            seat.chosen = self.label is None or self.label in labels
            self._place(seat)

    def revoke(self, identities: Collection[str]) -> None:
        """These are all who are revoked."""
        for identity in identities:
            if outcast := self.seated.get(_node(identity)):
                self.drop(outcast, Refusal.REVOKED)
            if outcast or identity not in self._reported_revoked:
                self.deliver(Revoked(_node(identity), identity))
        self._reported_revoked = identities

    def drop(self, seat: Seat, refusal: Refusal.Reason | None = None) -> None:
        if seat.desk.seats.pop(seat.number, None):
            seat.desk.orders.drop(seat.number, refusal)
            self.vacate(seat)

    def vacate(self, seat: Seat) -> None:
        if self.seated.get(seat.node) is not seat:
            return
        del self.seated[seat.node]
        if seat.chosen:
            self.deliver(Left(seat.node))
        for rival in seat.rivals:
            self._place(rival)

    def _place(self, seat: Seat) -> None:
        if not seat.open:
            return
        before = self.seated.get(seat.node)
        if before and before.process != seat.process:
            # Only a probe tells a clone's original from the dead stream of a restarted device.
            before.rivals += (seat,)
            if len(before.rivals) == 1:
                before.desk.orders.probe(before.number)
            return
        self.seated[seat.node] = seat
        if before:
            self.drop(before)
        seat.desk.orders.admit(seat.number, left_out=not seat.chosen)
        # A device that has moved with nothing in flight goes on with its session.
        if seat.chosen and not (before and before.chosen and not before.unanswered):
            self.deliver(seat.joined)
        elif before and before.chosen and not seat.chosen:
            self.deliver(Left(seat.node))
        for rival in before.rivals if before else ():
            self._place(rival)


def _node(identity: str) -> int:
    # Flower keeps 0 and 1 for its own use.
    return int(identity, 16) + 2
