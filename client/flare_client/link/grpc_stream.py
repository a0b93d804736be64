"""The device's end of one gRPC stream, on a connection of its own.

This speaks gRPC through `h2` and `ssl` and not through grpcio, whose handshake alone would cost
more than a paced round's whole budget, and which can neither count its bytes nor ignore a wrong
clock. docs/measurements/traffic.md has the figures.
"""

import asyncio
import ipaddress
import os
import socket
import ssl
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from google.protobuf.message import DecodeError
from h2 import events
from h2.exceptions import H2Error

from flare_client.link.http2 import STREAM, Call, failure, is_success
from flare_client.link.proxy import Proxy, past_reply
from flare_common.protocol.framing import delay_acknowledgements, framed, take_message
from flare_common.protocol.wire.link_pb2 import Down, Up

WINDOW = 4 << 20
"""Bytes that the server may send ahead."""

_SETTINGS_HEADER = bytes.fromhex("04 00 00000000")  # Without the length that precedes it.
_SETTINGS_ACK = bytes.fromhex("000000 04 01 00000000")
_UNACKNOWLEDGED_MS = 90_000


class Lost(Exception):
    """The connection is over. Another may work."""


class Plaintext(Lost):
    """The server answered a TLS handshake with bare HTTP/2."""


@cache
def _tls() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # TLS still proves that the server holds its certificate's key. Whether that certificate is
    # the fleet's is for `Identity` to say, before any secret is sent.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.options &= ~ssl.OP_ENABLE_MIDDLEBOX_COMPAT
    context.options |= ssl.OP_NO_TICKET
    with suppress(ssl.SSLError):  # OpenSSL before 3.0 cannot be told, and prefers it anyway.
        context.set_ecdh_curve("X25519")
    context.set_alpn_protocols(["h2"])
    return context


class GrpcStream(asyncio.Protocol):
    """Carries `Up` and `Down` messages. `count` hears the size of every read and write."""

    def __init__(
        self, host: str, secure: bool, count: Callable[[int], None], window: int = WINDOW
    ) -> None:
        self.certificate = b""
        self.address = ""
        self.answer_due = False
        """One answer is due soon, so acknowledging the server's settings can share its packet."""
        self.speaks_http2 = False
        """Whatever answers there speaks HTTP/2."""
        self.ended = False
        """The gateway itself ended the stream, so the path is not to blame."""
        self.heard = self.spoke = asyncio.get_running_loop().time()
        self._count = count
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._host, name = host, _name(host)
        self._tls = _tls().wrap_bio(self._incoming, self._outgoing, False, name) if secure else None
        self._http = Call(name, secure, window)
        self._tunnel_request = b""
        """Set until the proxy has opened its tunnel."""
        self._tunnel_reply = b""
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._messages: deque[Down] = deque()
        self._changed = asyncio.Event()
        self._unsent = bytearray()
        self._withheld = b""
        self._opened = self._paused = False
        self._lost: Lost | None = None

    @property
    def draining(self) -> bool:
        return self._http.draining

    @property
    def reached(self) -> bool:
        """Whether the connection got as far as the server's port."""
        return bool(self.address) and not self._tunnel_request

    @property
    def session(self) -> ssl.SSLSession | None:
        """Spares a later stream the certificate. That one still exchanges new keys."""
        return self._tls.session if self._tls else None

    def resume(self, session: ssl.SSLSession | None) -> None:
        if self._tls and session:
            self._tls.session = session

    async def connect(self, port: int, proxy: Proxy | None, known_address: str = "") -> None:
        host, loop = self._host, asyncio.get_running_loop()
        if proxy:
            self._tunnel_request = proxy.request(host, port)
            host, port = proxy.host, proxy.port
        try:
            if known_address:
                await loop.create_connection(lambda: self, sock=await _dial(known_address, port))
            else:
                await loop.create_connection(lambda: self, host, port, happy_eyeballs_delay=3)
        except OSError as error:
            raise Lost(_explain(error) + (" at the proxy" if proxy else "")) from error

    async def secured(self) -> None:
        await self.until(lambda: bool(self.certificate) if self._tls else not self._tunnel_request)

    def narrow(self, window: int) -> None:
        """Let the server send no further ahead than this, from the next message on."""
        self._http.narrow(window)

    def post(self, message: Up) -> None:
        self._unsent += framed(message.SerializeToString())
        self.spoke = asyncio.get_running_loop().time()
        self._opened = True
        self._flush()

    async def send(self, message: Up) -> None:
        """Post a message and wait until the socket has taken it."""
        self.post(message)
        await self.until(lambda: not self._unsent)

    async def receive(self) -> Down:
        await self.until(lambda: bool(self._messages))
        return self._messages.popleft()

    async def until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._lost:
                raise self._lost
            self._changed.clear()
            await self._changed.wait()

    def close(self, reason: str = "closed") -> None:
        """Reset the connection: one packet, where a polite close takes four."""
        self._fail(Lost(reason))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self.address = (transport.get_extra_info("peername") or [""])[0]
        self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if sys.platform == "linux":
            # Notices an answer that went into a dead connection just before a silent rest.
            self._set_option(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        if self._tunnel_request:
            self._write(self._tunnel_request)
        elif self._tls is not None:
            self._handshake(self._tls)

    def data_received(self, data: bytes) -> None:
        self.heard = asyncio.get_running_loop().time()
        self._count(len(data))
        try:
            if self._tunnel_request:
                data = self._leave_proxy(data)
            plain = self._decrypt(data)
            if not self.speaks_http2 and plain.startswith(b"HTTP/"):
                raise ConnectionError("what answers there speaks HTTP/1, and gRPC needs HTTP/2")
            for event in self._http.receive_data(plain):
                self._handle(event)
            self._flush()
        except ssl.SSLError as error:
            bare = not self.certificate and data[3:9] == _SETTINGS_HEADER
            self._fail(Plaintext() if bare else Lost(f"TLS failed: {error.reason}"))
        except ConnectionError as error:
            self.close(str(error))
        except (H2Error, DecodeError):
            self.close("what answers there is not a flare server")
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(_explain(exc) if isinstance(exc, OSError) else "the server hung up")

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush()
        self._changed.set()

    def _leave_proxy(self, data: bytes) -> bytes:
        self._tunnel_reply += data
        if (through := past_reply(self._tunnel_reply)) is not None:
            self._tunnel_request = b""
        return through or b""

    def _handshake(self, tls: ssl.SSLObject) -> None:
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            self._write(self._outgoing.read())
        else:
            # The handshake's last bytes wait, to share a packet with the first message.
            self.certificate = tls.getpeercert(binary_form=True) or b""

    def _decrypt(self, data: bytes) -> bytes:
        if self._tls is None or self._tunnel_request:
            return data
        self._incoming.write(data)
        if not self.certificate:
            self._handshake(self._tls)
        records = []
        with suppress(ssl.SSLWantReadError):
            while self.certificate and (record := self._tls.read(1 << 14)):
                records.append(record)
        return b"".join(records)

    def _handle(self, event: events.Event) -> None:
        if self._lost:
            return
        if is_success(event):
            self.ended = True
            self.close("the server ended the stream")
        elif reason := failure(event):
            self.close(reason)
        elif isinstance(event, events.DataReceived):
            self._buffer += event.data
            while (message := take_message(self._buffer)) is not None:
                self._messages.append(Down.FromString(message))
            self._http.acknowledge_received_data(event.flow_controlled_length, STREAM)
        elif isinstance(event, events.RemoteSettingsChanged):
            self.speaks_http2 = True

    def _flush(self) -> None:
        if self._lost or not self._opened:
            return
        while self._unsent and not self._paused:
            window = self._http.local_flow_control_window(STREAM)
            if (size := min(window, self._http.max_outbound_frame_size)) <= 0:
                break
            self._http.send_data(STREAM, bytes(self._unsent[:size]))
            del self._unsent[:size]
        data, self._withheld = self._withheld + self._http.data_to_send(), b""
        if self.answer_due and data == _SETTINGS_ACK:
            self._withheld = data
            return
        if self._tls is not None:
            if data:
                self._tls.write(data)
            data = self._outgoing.read()
        self._write(data)

    def _write(self, data: bytes) -> None:
        if data and self._transport is not None and not self._lost:
            self._transport.write(data)
            delay_acknowledgements(self._transport.get_extra_info("socket"))
            self._count(len(data))

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        assert self._transport is not None
        with suppress(OSError):  # The connection may already be gone.
            self._transport.get_extra_info("socket").setsockopt(level, option, value)

    def _fail(self, error: Lost) -> None:
        self._lost = self._lost or error
        self._changed.set()
        if self._transport is not None:
            self._transport.abort()


async def _dial(address: str, port: int) -> socket.socket:
    """Connect so that TCP's last word of greeting shares a packet with TLS's first."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    connection = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        connection.setblocking(False)
        delay_acknowledgements(connection)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))
    except BaseException:
        connection.close()
        raise
    return connection


def _name(host: str) -> str | None:
    """The host as TLS and HTTP/2 name it. TLS has no way to name an address."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host.encode("idna").decode().rstrip(".")
    return None


def _explain(error: OSError) -> str:
    if error.errno and not isinstance(error, socket.gaierror):
        return os.strerror(error.errno).lower()
    return str(error.strerror or error).lower()
