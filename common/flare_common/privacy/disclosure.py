"""What a private device may tell the server. docs/reference/privacy.md has the same table.

A supervisor needs this too, so it imports no torch.
"""

import json
from contextlib import suppress

from google.protobuf.message import Message

from flare_common.protocol.wire import round_pb2 as wire

DISCLOSED = {
    "Reply": {
        *("ticket", "update", "done", "status", "unbriefed", "lost", "digests", "forgot_since"),
        *("buffers", "skipped", "failure", "wants_pack"),
    },
    "Status": {"ticket", "round", "whole", "exports", "identity", "name", "task_digest"},
    "Update": {"payload", "examples", "residual_norm", "epsilon", "draws"},
    "Failure": {"diverged"},
}
"""Any other field is withheld, so a new one is until it has been thought about."""
WITHHELD_TEXT = "It has failed. Under privacy only the device's own log says why."


def privacy_unit(brief: wire.Brief) -> str | None:
    """What the run protects, if it is private."""
    with suppress(ValueError, AttributeError, RecursionError):  # No device joins such a run.
        if (settings := json.loads(brief.settings)).get("epsilon") is not None:
            return str(settings.get("privacy_unit", "example"))
    return None


def same_run(one: wire.Brief, other: wire.Brief) -> bool:
    """A residual that was built without noise must never go on in a private run."""
    return one.run == other.run and privacy_unit(one) == privacy_unit(other)


def withhold(reply: wire.Reply) -> None:
    _clear(reply)
    if reply.HasField("failure"):
        reply.failure.text = WITHHELD_TEXT


def _clear(message: Message) -> None:
    for field, value in message.ListFields():
        if field.name not in DISCLOSED.get(message.DESCRIPTOR.name, ()):
            message.ClearField(field.name)
        elif isinstance(value, Message):
            _clear(value)
