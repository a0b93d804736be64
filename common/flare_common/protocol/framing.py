"""What both ends do beneath the link's messages: gRPC's framing, and sparing TCP's packets."""

import socket
import struct
import sys
from contextlib import suppress

from google.protobuf.message import DecodeError

from flare_common.protocol.link import MESSAGE_BYTES

_PREFIX = struct.Struct(">BI")


def framed(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message


def take_message(received: bytearray) -> bytes | None:
    """Remove the first message, if all of it has come."""
    if len(received) < _PREFIX.size:
        return None
    compressed, length = _PREFIX.unpack_from(received)
    if compressed or length > MESSAGE_BYTES:  # A small compressed one could unpack into a large.
        raise DecodeError
    if len(received) < (end := _PREFIX.size + length):
        return None
    message = bytes(received[_PREFIX.size : end])
    del received[:end]
    return message


def delay_acknowledgements(connection: socket.socket) -> None:
    """Let them ride on the next message. Alone, each costs 52 bytes."""
    if sys.platform == "linux":
        with suppress(OSError):  # The connection may already be gone.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
