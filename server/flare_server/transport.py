"""How the strategy reaches devices: opaque frames out, events in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Joined:
    """A device can be reached. If it could before, what was in flight is lost."""

    node: int
    identity: str | None = None
    """Who the transport has proved it to be, for as long as the fleet lasts."""
    name: str = ""


@dataclass(slots=True)  # A frozen one takes three times as long to make.
class Received:
    """A device has sent a frame."""

    node: int
    frame: bytes


@dataclass(frozen=True, slots=True)
class Left:
    """A device can no longer be reached."""

    node: int


@dataclass(frozen=True, slots=True)
class Revoked:
    """A device that is not there, and will never be let in again."""

    node: int
    identity: str


Event = Joined | Received | Left | Revoked


@dataclass(frozen=True, slots=True)
class GatewayState:
    """A gateway on the broker, as status shows it."""

    name: str
    state: str
    """serving, stopped or lost."""
    devices: int


class Transport(Protocol):
    """What carries frames between a server and its devices."""

    def attach(self, deliver: Callable[[Event], None]) -> None:
        """Report every event from now on, from any thread, starting with who is already there."""

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        """Queue a frame for each node without waiting. One for a node that has left is dropped."""

    def limit_frames(self, size: int) -> None:
        """Refuse frames from devices that are longer than `size` bytes."""
