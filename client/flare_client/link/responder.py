"""What the connection asks of whatever answers the server."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Answer:
    """A frame for the server, and what it means for the connection."""

    frame: bytes
    rest: float = 0
    """Seconds, from when the request arrived, in which the server will ask nothing more."""
    finished: bool = False
    """The run is complete and this is the device's last frame in it."""
    fatal: str = ""
    """Why the device cannot take part until a person acts."""
    wrong_server: bool = False
    """That person may be the server's operator, so the device is to try again now and then."""
    pack: str | None = None
    """The pack that the device runs from now on, if that is news."""


Ask = Callable[[bytes], Awaitable[Answer]]


class Responder(Protocol):
    """Whatever works the server's requests, on the caller's thread."""

    def answer(self, frame: bytes) -> Answer:
        """Handle one frame. This may train for an hour."""

    def idle(self) -> None:
        """Do what is due between frames, such as saving."""
