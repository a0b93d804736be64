"""How a device gets in, and what each refusal means for it."""

import platform
from importlib import metadata

from flare_client.link.grpc_stream import GrpcStream, Lost
from flare_client.link.identity import FILE, Identity
from flare_common.errors import FlareError
from flare_common.protocol.link import NAME_LENGTH, WIRE_VERSION
from flare_common.protocol.wire.link_pb2 import Down, Hello, Refusal, Up

_ASK = "Get a new one with 'flare-server invite' and pass it with --invite."
_START_OVER = f"delete {FILE} in its state folder and enrol it with a new --invite."
_NEEDS_A_PERSON = {
    Refusal.NOT_INVITED: f"The server knows neither this device nor its invite. {_ASK}",
    Refusal.INVITE_EXPIRED: f"The invite has expired. {_ASK}",
    Refusal.INVITE_USED: f"The invite is used up: other devices have enrolled with it. {_ASK}",
    Refusal.REVOKED: f"This device has been revoked. To bring it back, {_START_OVER}",
    Refusal.CLONE: (
        "Another device with this identity is connected, so this one is a clone (a copied SD card "
        "or state folder). Empty its state folder and enrol it with a new --invite."
    ),
}
_UNINVITED = (Refusal.NOT_INVITED, Refusal.INVITE_EXPIRED, Refusal.INVITE_USED)
_MAY_PASS = {
    Refusal.FULL: "the server has as many devices as it takes",
    Refusal.BUSY: "the server is busy",
    Refusal.TOO_LARGE: "the server refused an answer as too large",
    Refusal.MALFORMED: "the server could not read a message",
    Refusal.SILENT: "the server heard nothing from this device for too long",
}


class Rejected(Lost):
    """One end gave up on the stream, for a reason that may pass."""


class WrongServer(Lost):
    """This device cannot work with what answers, until someone mends one end or the other.

    It waits for that, since otherwise one slip at the server would take a visit to every device.
    """


def installed_software() -> str:
    found = (next(iter(metadata.distributions(name=name)), None) for name in ("flare-fl", "torch"))
    versions = [f"{package.name} {package.version}" for package in found if package]
    return ", ".join([*versions, f"Python {platform.python_version()}"])


async def shake_hands(
    stream: GrpcStream, identity: Identity, name: str, process: int, software: str = ""
) -> Down:
    """Make sure of the server, and only then say who this device is. Returns the welcome."""
    if stream.certificate and not identity.knows(stream.certificate):
        stream.post(Up(challenge=True))
        if not identity.trust(stream.certificate, (await _expect(stream, "proof")).proof):
            raise WrongServer(
                "That server is not the one in this device's invite. Check --server and --invite "
                "here, and --fleet there; behind a proxy that ends TLS, --certificate too."
            )
    hello = Hello(
        version=WIRE_VERSION,
        secret=identity.secret,
        process=process,
        name=name.encode(errors="replace").decode()[:NAME_LENGTH],
        token=identity.token,
        software=software,
    )
    stream.post(Up(hello=hello))
    welcome = await _expect(stream, "welcome", enrolled=identity.enrolled)
    identity.welcomed()
    return welcome


async def receive(stream: GrpcStream, enrolled: bool = False) -> Down:
    """The next message. A refusal is raised."""
    message = await stream.receive()
    if not message.HasField("refusal"):
        return message
    reason, version = message.refusal.reason, message.refusal.version
    if reason == Refusal.VERSION:
        older = "this device" if version > WIRE_VERSION else "the server"
        raise WrongServer(
            f"The server speaks wire version {version} and this device {WIRE_VERSION}. "
            f"Upgrade flare-fl on {older}."
        )
    if enrolled and reason in _UNINVITED:
        raise WrongServer(
            "The server has forgotten this device, as when its fleet is restored from an old "
            "backup. Restore a newer one there, or pass a new --invite here."
        )
    if reason in _NEEDS_A_PERSON:
        raise FlareError(_NEEDS_A_PERSON[reason])
    raise Rejected(_MAY_PASS.get(reason, "the server refused"))


async def _expect(stream: GrpcStream, kind: str, enrolled: bool = False) -> Down:
    message = await receive(stream, enrolled)
    if message.WhichOneof("kind") != kind:
        raise Rejected("what answers there is not a flare server")
    return message
