"""A trunk: the messages between one gateway and the run, whole, in order and once each.

NATS delivers at most once, and drops a subscriber that falls far behind. So each end numbers its
bytes, keeps them until they are acknowledged, and has only so many under way. It has no socket
and no clock.
"""

import struct

from flare_common.protocol.link import Timing
from flare_common.protocol.wire.broker_pb2 import Envelope

VERSION = 1
CHUNK_BYTES = 256 * 1024
WINDOW_BYTES = 8 * CHUNK_BYTES
_LENGTH = struct.Struct("<Q")
_BEATS_TO_RESEND, _BEATS_TO_GIVE_UP = 3, 30


def beat(timing: Timing) -> float:
    """Each end says something this often."""
    return timing.probe / 10


class Trunk:
    """One end. `header` names the trunk in each envelope."""

    def __init__(self, header: Envelope, timing: Timing, now: float) -> None:
        self.header = header
        self.heard = now
        self._beat = beat(timing)
        self._outgoing, self._incoming = bytearray(), bytearray()
        self._acknowledged = self._sent = self._received = self._told = 0
        self._beat_at = now
        self._waiting_since, self._patience = now, _BEATS_TO_RESEND * self._beat

    @property
    def flushed(self) -> bool:
        return not self._outgoing

    def is_silent(self, now: float) -> bool:
        return now - self.heard > _BEATS_TO_GIVE_UP * self._beat

    def write(self, message: bytes) -> None:
        self._outgoing += _LENGTH.pack(len(message))
        self._outgoing += message

    def take(self, envelope: Envelope, now: float) -> list[bytes]:
        """Returns the messages that it completes."""
        self.heard = now
        if 0 < (news := envelope.received - self._acknowledged) <= len(self._outgoing):
            del self._outgoing[:news]
            self._acknowledged, self._sent = envelope.received, max(self._sent, envelope.received)
            self._waiting_since, self._patience = now, _BEATS_TO_RESEND * self._beat
        if envelope.offset <= self._received:  # Or else something was lost, and will come again.
            fresh = envelope.data[self._received - envelope.offset :]
            self._incoming += fresh
            self._received += len(fresh)
        messages = []
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages.append(bytes(self._incoming[_LENGTH.size : end]))
            del self._incoming[:end]
        return messages

    def due(self, now: float) -> list[bytes]:
        """The envelopes to publish now."""
        if self._sent == self._acknowledged:
            self._waiting_since = now
        elif now - self._waiting_since > self._patience:
            self._sent, self._waiting_since = self._acknowledged, now
            self._patience = min(2 * self._patience, _BEATS_TO_GIVE_UP / 2 * self._beat)
        envelopes = []
        while (start := self._sent - self._acknowledged) < min(len(self._outgoing), WINDOW_BYTES):
            data = bytes(self._outgoing[start : start + CHUNK_BYTES])
            envelopes.append(self._envelope(now, data))
            self._sent += len(data)
        if now >= self._beat_at or self._received - self._told >= CHUNK_BYTES:
            envelopes.append(self._envelope(now, b""))
        return envelopes

    def _envelope(self, now: float, data: bytes) -> bytes:
        self._beat_at, self._told = now + self._beat, self._received
        envelope = Envelope(offset=self._sent, received=self._received, data=data)
        envelope.MergeFrom(self.header)
        return envelope.SerializeToString()


def farewell(header: Envelope) -> bytes:
    """Says that the trunk of this header is no more."""
    closed = Envelope(
        version=VERSION, gateway=header.gateway, epoch=header.epoch, run=header.run, closed=True
    )
    return closed.SerializeToString()
