"""How a session opens. It needs no torch, so a device can fetch a task before it loads one."""

import hashlib
from contextlib import suppress

from google.protobuf.message import DecodeError

from flare_common.errors import WrongServerError
from flare_common.flower.app_terms import FLOWER_MESSAGE
from flare_common.protocol.wire import round_pb2 as wire

ROUND_PROTOCOL = 2
_GREETING_BYTES = 64


def brief_id(brief: wire.Brief) -> bytes:
    told = brief.run + (brief.settings + brief.task_digest).encode() + brief.pack.sha256
    return hashlib.sha256(told).digest()[:8]


def greeting_in(frame: bytes) -> wire.Greeting | None:
    """For whoever only listens in, and should not parse a long frame."""
    with suppress(DecodeError):
        request = wire.Request.FromString(frame if len(frame) <= _GREETING_BYTES else b"")
        return request.greeting if request.HasField("greeting") else None
    return None


def read_request(frame: bytes, request: wire.Request) -> None:
    """Fill in `request`, as far as is possible even when this device cannot answer it."""
    if frame.startswith(FLOWER_MESSAGE):
        raise WrongServerError("The server runs a Flower app. Name its ClientApp with --app.")
    request.ParseFromString(frame)
    if request.HasField("greeting") and (version := request.greeting.version) != ROUND_PROTOCOL:
        older = "this device" if version > ROUND_PROTOCOL else "the server"
        raise WrongServerError(
            f"The server speaks round protocol {version} and this device {ROUND_PROTOCOL}. "
            f"Upgrade flare-fl on {older}."
        )
