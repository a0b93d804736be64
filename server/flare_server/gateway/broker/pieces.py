"""The gateways' caches: what many requests share crosses the broker once for each gateway.

A request is a ticket of its own and then protobuf fields, and the long fields are what devices
have in common: a delta, a block of the model, a part of a pack, the brief. The run remembers which
pieces each gateway holds, by their hashes, and tells it which to forget.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import count

from flare_common.protocol.wire.broker_pb2 import Body, Frames, Order, Piece

CACHE_BYTES = 256_000_000
_TICKET_BYTES = 5
_SHORTEST_PIECE = 24
_BOOKKEEPING_BYTES = 200
_FIXED_WIDTHS = {1: 8, 5: 4}


class Packer:
    """The run's end."""

    def __init__(self) -> None:
        self._held: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        """Each piece's number and cost, the one longest unused first."""
        self._cost = 0
        self._numbers = count(1)

    def pack(self, frames: Iterable[tuple[int, bytes]]) -> Iterator[Order]:
        seats, tickets, places = [], [], []
        bodies: dict[bytes, int] = {}
        for seat, frame in frames:
            seats.append(seat)
            tickets.append(frame[:_TICKET_BYTES])
            places.append(bodies.setdefault(frame[_TICKET_BYTES:], len(bodies)))
        packed = Frames(seats=seats, tickets=tickets, places=places)
        for body in bodies:
            yield from self._describe(body, packed.bodies.add())
        while self._cost > CACHE_BYTES:
            number, cost = self._held.popitem(last=False)[1]
            self._cost -= cost
            packed.forget.append(number)
        yield Order(frames=packed)

    def _describe(self, body: bytes, description: Body) -> Iterator[Order]:
        for piece in _pieces(body):
            if len(piece) < _SHORTEST_PIECE:
                description.pieces.append(0)
                description.short.append(piece)
                continue
            key = hashlib.sha256(piece).digest()
            if key not in self._held:
                self._held[key] = next(self._numbers), len(piece) + _BOOKKEEPING_BYTES
                self._cost += self._held[key][1]
                yield Order(keep=Piece(number=self._held[key][0], data=piece))
            self._held.move_to_end(key)
            description.pieces.append(self._held[key][0])


class Cache(dict[int, bytes]):
    """A gateway's end: the pieces by their numbers."""

    def unpack(self, packed: Frames) -> list[tuple[int, bytes]]:
        bodies = []
        for body in packed.bodies:
            short = iter(body.short)
            bodies.append(b"".join([self[n] if n else next(short) for n in body.pieces]))
        for number in packed.forget:
            del self[number]
        parts = zip(packed.seats, packed.tickets, packed.places, strict=True)
        return [(seat, ticket + bodies[place]) for seat, ticket, place in parts]


def _pieces(body: bytes) -> Iterator[bytes]:
    """Cut it where its fields end. Any bytes will do, since the pieces always add up to them."""
    start = 0
    while start < len(body):
        tag, end = _varint(body, start)
        if (kind := tag & 7) in (0, 2):
            number, end = _varint(body, end)
            end += number if kind else 0
        else:
            end += _FIXED_WIDTHS.get(kind, len(body))
        yield body[start:end]
        start = end


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number there, and where it ends."""
    number = 0
    for place, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, start + place + 1
    return 0, len(data)
