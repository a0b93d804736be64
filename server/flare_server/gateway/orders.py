"""What a run and a gateway say to each other, by calls in one process or through a broker.

A *seat* is one device process at one gateway. The gateway numbers its seats, and never uses a
number twice, so news of an old seat cannot be taken for a new one's.
"""

from collections.abc import Iterable, Mapping
from typing import Protocol

from flare_common.protocol.wire.link_pb2 import Refusal
from flare_server.fleet.register import Claim, Contact


class Orders(Protocol):
    """From the run to a gateway. One for a seat that has gone does nothing."""

    def admit(self, seat: int, left_out: bool) -> None: ...

    def drop(self, seat: int, refusal: Refusal.Reason | None) -> None:
        """Refuse a claim, or end a seat. With no refusal, the device just dials again."""

    def probe(self, seat: int) -> None:
        """Find out whether the device is still there."""

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None: ...

    def limit_frames(self, size: int) -> None: ...


class Reports(Protocol):
    """From a gateway to the run."""

    def claim(self, seat: int, claim: Claim, process: int) -> None:
        """A device has said hello."""

    def received(self, frames: Iterable[tuple[int, bytes]]) -> None: ...

    def alive(self, seat: int) -> None:
        """It has answered a probe. One that does not is reported to have left."""

    def left(self, seat: int) -> None: ...

    def heard(self, contacts: Mapping[str, Contact]) -> None: ...
