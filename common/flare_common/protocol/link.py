"""What both ends of the link agree on. proto/link.proto has the messages."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from io import BytesIO
from urllib.parse import urlsplit

from flare_common.errors import FlareError
from flare_common.protocol.carrier import DAY
from flare_common.protocol.wire.link_pb2 import Down, Up

WIRE_VERSION = 1
SERVICE = "flare.Link"
METHOD = "Open"
DEFAULT_PORT = 9092

SECRET_BYTES = 16
NAME_LENGTH = 64
PART_BYTES = 32 * 1024
MESSAGE_BYTES = PART_BYTES + 64
FRAME_BYTES = 2**31 - 1
LONGEST_REST = 31 * 86_400


@dataclass(frozen=True, slots=True)
class Timing:
    """The link's intervals in seconds, alike on both ends. Tests and benchmarks shorten them."""

    heartbeat: float = 240
    """A device says something this often, unless it has announced a rest."""
    patience: float = 60
    """How long either end waits for what should come at once."""
    probe: float = 10
    """How long a device has to show that it is still there, when it has a rival."""
    lead: float = 30
    """How long before a rest ends the device makes sure of its connection."""
    day: float = DAY
    """Of a plan or an allowance."""

    def scaled(self, factor: float) -> "Timing":
        return Timing(*(seconds * factor for seconds in astuple(self)))


TIMING = Timing()


def parts(frame: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yield each part of a frame, and whether it is the last."""
    for start in range(0, max(len(frame), 1), PART_BYTES):
        yield frame[start : start + PART_BYTES], start + PART_BYTES >= len(frame)


class Reassembler:
    """Joins the parts that one stream brings into frames."""

    def __init__(self) -> None:
        self._so_far = BytesIO()

    def add(self, message: Up | Down, limit: int = FRAME_BYTES) -> bytes | None:
        """Return the frame if this is its last part. Raise OverflowError past `limit` bytes."""
        self._so_far.write(message.frame or message.part)
        if self._so_far.tell() > limit:
            raise OverflowError
        if message.HasField("part"):
            return None
        whole, self._so_far = self._so_far, BytesIO()
        return whole.getvalue()


def endorsement(certificate: bytes) -> bytes:
    """What a fleet's authority signs to vouch for a TLS certificate, given in DER."""
    return b"flare link certificate\0" + certificate


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_addresses(addresses: str) -> list[tuple[str, int]]:
    """Read one, or several with commas between."""
    return [split_address(address) for address in addresses.strip(", ").split(",")]


def split_address(address: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    """Read HOST, HOST:PORT or [IPV6]:PORT."""
    try:
        url = urlsplit(f"//{address.strip()}")
        if url.hostname and not (url.path or url.query or url.fragment or "@" in url.netloc):
            url.hostname.encode("idna")
            if url.hostname.isprintable() and " " not in url.hostname:
                return url.hostname, default_port if url.port is None else url.port
    except ValueError:
        pass
    raise FlareError(
        f"{address[:100]!r} is not an address. Write HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT} "
        f"or [::1]:{DEFAULT_PORT}."
    )
