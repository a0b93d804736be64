"""The device's end of one gRPC stream, on a connection of its own.

This speaks gRPC through `h2` and `ssl` and not through grpcio, whose handshake alone would cost
more than a paced round's whole budget, and which can neither count its bytes nor ignore a wrong
clock. docs/measurements/traffic.md has the figures.
"""

import asyncio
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
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from flare_common.protocol.link import MESSAGE_BYTES, METHOD, SERVICE
from flare_common.protocol.wire.link_pb2 import Down, Up

WINDOW = 4 << 20
"""Bytes that the server may send ahead."""

_STREAM = 1
_PREFIX = struct.Struct(">BI")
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

    def __init__(self, secure: bool, count: Callable[[int], None], window: int = WINDOW) -> None:
        self.certificate = b""
        self.address = ""
        self.answer_due = False
        """One answer is due soon, so acknowledging the server's settings can share its packet."""
        self.speaks_http2 = False
        """Whatever answers there speaks HTTP/2."""
        self.ended = False
        """The server ended the stream, so the path is not to blame."""
        self.heard = self.spoke = asyncio.get_running_loop().time()
        self._count = count
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _tls().wrap_bio(self._incoming, self._outgoing) if secure else None
        self._http = _open_stream(secure, window)
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._messages: deque[Down] = deque()
        self._changed = asyncio.Event()
        self._unsent = bytearray()
        self._withheld = b""
        self._opened = self._paused = False
        self._lost: Lost | None = None

    async def connect(self, host: str, port: int) -> None:
        try:
            await asyncio.get_running_loop().create_connection(
                lambda: self, host, port, happy_eyeballs_delay=3
            )
        except OSError as error:
            raise Lost(_explain(error)) from error

    async def secured(self) -> None:
        await self.until(lambda: self._tls is None or bool(self.certificate))

    def post(self, message: Up) -> None:
        body = message.SerializeToString()
        self._unsent += _PREFIX.pack(0, len(body)) + body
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
        if self._tls is not None:
            self._handshake(self._tls)

    def data_received(self, data: bytes) -> None:
        self.heard = asyncio.get_running_loop().time()
        self._count(len(data))
        try:
            for event in self._http.receive_data(self._decrypt(data)):
                self._handle(event)
            self._flush()
        except ssl.SSLError as error:
            bare = not self.certificate and data[3:9] == _SETTINGS_HEADER
            self._fail(Plaintext() if bare else Lost(f"TLS failed: {error.reason}"))
        except (H2Error, DecodeError) as error:
            # h2 also refuses the ping that follows a stopping server's GOAWAY.
            stopping = self.speaks_http2 and isinstance(error, H2Error)
            self.ended |= stopping
            self.close(
                "the server broke off" if stopping else "what answers there is not a flare server"
            )
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(_explain(exc) if isinstance(exc, OSError) else "the server hung up")

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush()
        self._changed.set()

    def _handshake(self, tls: ssl.SSLObject) -> None:
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            self._write(self._outgoing.read())
        else:
            # The handshake's last bytes wait, to share a packet with the first message.
            self.certificate = tls.getpeercert(binary_form=True) or b""

    def _decrypt(self, data: bytes) -> bytes:
        if self._tls is None:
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
        match event:
            case events.DataReceived():
                self._buffer += event.data
                self._unpack()
                self._http.acknowledge_received_data(event.flow_controlled_length, _STREAM)
            case events.RemoteSettingsChanged():
                self.speaks_http2 = True
            case events.StreamEnded() | events.StreamReset() | events.ConnectionTerminated():
                self.ended = True
                self.close("the server ended the stream")

    def _unpack(self) -> None:
        while len(self._buffer) >= _PREFIX.size:
            compressed, length = _PREFIX.unpack_from(self._buffer)
            if compressed or length > MESSAGE_BYTES:
                raise DecodeError
            if len(self._buffer) < (end := _PREFIX.size + length):
                return
            self._messages.append(Down.FromString(bytes(self._buffer[_PREFIX.size : end])))
            del self._buffer[:end]

    def _flush(self) -> None:
        if self._lost or not self._opened:
            return
        while self._unsent and not self._paused:
            window = self._http.local_flow_control_window(_STREAM)
            if (size := min(window, self._http.max_outbound_frame_size)) <= 0:
                break
            self._http.send_data(_STREAM, bytes(self._unsent[:size]))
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
            if sys.platform == "linux":
                # Lets acknowledgements ride on our next message; alone, each costs 52 bytes.
                self._set_option(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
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


def _open_stream(secure: bool, window: int) -> H2Connection:
    http = H2Connection(H2Configuration(client_side=True, header_encoding=None))
    http.local_settings = Settings(initial_values={SettingCodes.INITIAL_WINDOW_SIZE: window})
    http.initiate_connection()
    if window > http.inbound_flow_control_window:
        http.increment_flow_control_window(window - http.inbound_flow_control_window)
    headers = {
        ":method": "POST",
        ":scheme": "https" if secure else "http",
        ":authority": "flare",
        ":path": f"/{SERVICE}/{METHOD}",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    http.send_headers(_STREAM, list(headers.items()))
    return http


def _explain(error: OSError) -> str:
    if error.errno and not isinstance(error, socket.gaierror):
        return os.strerror(error.errno).lower()
    return str(error.strerror or error).lower()
