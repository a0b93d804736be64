"""Where the broker is, and how to get in. Reading that needs no NATS client."""

import hashlib
import re
import ssl
from dataclasses import dataclass, field
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote

from flare_common.errors import FlareError
from flare_common.protocol.link import join_address, split_address

DEFAULT_PORT = 4222
_URL = re.compile(r"(?:(nats|tls)://)?(?:(.*)@)?([^@/]+)(?:/([\w-]{0,64}))?", re.I | re.A)


@dataclass(frozen=True)
class Broker:
    """A NATS server, or several of one cluster."""

    addresses: tuple[str, ...]
    channel: str = ""
    """Keeps apart runs of one fleet that share the broker."""
    login: str = field(default="", repr=False)
    """USER:PASSWORD, or a token."""
    tls: ssl.SSLContext | None = None
    remote: bool = False
    """Some address is not on loopback."""

    def __str__(self) -> str:
        return ",".join(self.addresses)

    def subject(self, authority: bytes | None) -> str:
        """What the subjects of this fleet and channel begin with."""
        fleet = hashlib.sha256(authority).hexdigest()[:16] if authority else "insecure"
        return f"flare.{fleet}.{self.channel or 'default'}"


def read_broker(urls: str, login_file: Path | None = None, ca: Path | None = None) -> Broker:
    """Read --broker and its companions. Off loopback, the link needs TLS and a login."""
    found = [_URL.fullmatch(url.strip()) for url in urls.split(",")]
    if not all(found):  # The text is not shown, as it may hold a password.
        raise FlareError(
            f"--broker must be nats://HOST:PORT, such as nats://127.0.0.1:{DEFAULT_PORT}, or "
            "several with commas between. A /CHANNEL of letters and digits may follow."
        )
    schemes, logins, hosts, channels = zip(*(url.groups("") for url in found if url), strict=True)
    if len({*filter(None, channels)}) > 1:
        raise FlareError("The addresses in --broker name different channels. Keep one.")
    places = [split_address(host, DEFAULT_PORT) for host in hosts]
    remote = not all(_is_loopback(host) for host, _ in places)
    try:
        login = login_file.read_text().strip() if login_file else unquote(max(logins))
    except (OSError, UnicodeError) as error:
        raise FlareError(f"Cannot read --broker-login {login_file}: {error}.") from error
    if not login and (remote or login_file):
        raise FlareError(
            "A broker that is not on loopback needs a login. Put USER:PASSWORD or a token in a "
            "file, and name it with --broker-login."
        )
    try:
        wanted = remote or ca or "tls" in map(str.lower, schemes)
        tls = ssl.create_default_context(cafile=ca) if wanted else None
    except OSError as error:
        raise FlareError(f"Cannot read a certificate from --broker-ca {ca}: {error}.") from error
    if find_spec("nats") is None:
        raise FlareError("A broker needs one more package. Install flare-fl[broker].")
    addresses = tuple(join_address(*place) for place in places)
    return Broker(addresses, max(channels), login, tls, remote)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
