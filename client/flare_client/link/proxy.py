"""Getting out through an HTTP proxy, by CONNECT."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from flare_common.errors import FlareError, printable
from flare_common.protocol.link import join_address, split_address

_LONGEST_REPLY = 1 << 16
_HINTS = {
    "403": " Have it allow CONNECT to that host and port",
    "407": " Give --proxy a user and a password that it accepts",
}


@dataclass(frozen=True, slots=True)
class Proxy:
    """An HTTP proxy. It sees only TLS pass through its tunnel."""

    host: str
    port: int
    login: str = field(repr=False)

    def request(self, host: str, port: int) -> bytes:
        target = join_address(host.encode("idna").decode(), port)
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if self.login:
            token = base64.b64encode(self.login.encode(errors="replace")).decode()
            lines.append(f"Proxy-Authorization: Basic {token}")
        return "\r\n".join([*lines, "", ""]).encode()


def read_proxy(url: str) -> Proxy:
    login, _, address = re.sub("(?i)^http://", "", url.strip()).rpartition("@")
    try:
        if "://" not in login:
            return Proxy(*split_address(address.removesuffix("/"), 80), unquote(login))
    except FlareError:
        pass
    # The text is not repeated, since it may hold a password.
    raise FlareError("--proxy takes http://HOST:PORT or http://USER:PASSWORD@HOST:PORT.")


def past_reply(received: bytes) -> bytes | None:
    """What came through the tunnel, or None until the proxy's reply is whole.

    Raises ConnectionError if it opens no tunnel.
    """
    head, whole, rest = received.partition(b"\r\n\r\n")
    if not whole and len(head) < _LONGEST_REPLY and b"HTTP/".startswith(head[:5]):
        return None
    status = re.match(r"HTTP/1\.\d ((\d{3}).*)", head.decode("latin-1"))
    if not (whole and status):
        raise ConnectionError("what answers at --proxy is not an HTTP proxy")
    if not status[2].startswith("2"):
        hint = _HINTS.get(status[2], "")
        raise ConnectionError(
            f"the proxy answered '{printable(status[1], 80)}'{hint and '.'}{hint}"
        )
    return rest
