"""The link's one gRPC method, served through `h2`.

grpcio's server cannot be told what to leave out of a handshake, or to send its answer in one
packet, and so costs a device that dials for each round a kilobyte more.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from OpenSSL import SSL

from flare_common.protocol import link
from flare_common.protocol.framing import delay_acknowledgements, framed, take_message
from flare_server.gateway.tls import Tls

log = logging.getLogger(__name__)

_PATH = f"/{link.SERVICE}/{link.METHOD}".encode()
_RESPONSE = [(":status", "200"), ("content-type", "application/grpc")]
_OK, _UNKNOWN, _RESOURCE_EXHAUSTED, _UNIMPLEMENTED = "0", "2", "8", "12"
_UPLOAD_WINDOW = 256 * 1024
"""Keeps an upload moving over long round trips. It is granted once one begins."""
_WAIT_FOR_A_WELCOME = 0.25
"""So long, the connection's own first words wait to share a packet with the call's."""
_MOST_UNSENT = 1 << 20
"""Only a peer that pings and never reads gets there: a call's writes wait far sooner."""
_MOST_UNPARSED = _UPLOAD_WINDOW + (1 << 17)
"""h2 would gather 16 MB of a frame before it checked the length."""


class Closed(Exception):
    """The device has closed its side of the stream, or lost it."""


@dataclass
class GrpcServer:
    """What the connections to one port share."""

    handler: Callable[["Call"], Awaitable[None]]
    """Its return ends the call. It is cancelled if the device goes first."""
    tls: SSL.Context | None
    most_connections: int
    patience: float
    """How long a connection may be without a call."""
    connections: set["Connection"] = field(default_factory=set)

    async def stop(self, grace: float) -> None:
        if calls := [c.call.task for c in self.connections if c.call]:
            await asyncio.wait(calls, timeout=grace)
        for connection in list(self.connections):
            connection.close()
        await asyncio.sleep(0)


class _OneCall(Settings):
    """Says only that, since every dial pays for it."""

    def __iter__(self) -> Iterator[int]:
        yield SettingCodes.MAX_CONCURRENT_STREAMS

    # A proxy may open more before it hears, and h2 would end the first for that.
    max_concurrent_streams = 100


class Connection(asyncio.Protocol):
    """One TCP connection, which carries one call at a time."""

    def __init__(self, server: GrpcServer) -> None:
        self.call: Call | None = None
        self.http = H2Connection(H2Configuration(client_side=False))
        self.http.local_settings = _OneCall(False, {SettingCodes.MAX_CONCURRENT_STREAMS: 1})
        self.paused = False
        self._server = server
        self._tls = Tls(server.tls) if server.tls else None
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._begun = self._flush_due = False
        self._unparsed = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport, self._socket = transport, transport.get_extra_info("socket")
        address = transport.get_extra_info("peername")
        if not address or len(self._server.connections) >= self._server.most_connections:
            transport.abort()
            return
        self.peer = link.join_address(address[0].removeprefix("::ffff:"), address[1])
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server.connections.add(self)
        self._after(self._server.patience, self.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._cancel_timer()
        if self._tls:
            self._tls.close()
            self._tls = None
        self._drop_call()

    def data_received(self, data: bytes) -> None:
        before = self.call
        try:
            if plain := self._tls.decrypt(data) if self._tls else data:
                if not self._begun:
                    self._begun = True
                    self.http.initiate_connection()
                self._unparsed += len(plain)
                for event in self.http.receive_data(plain):
                    self._unparsed = 0
                    self._handle(event)
        except (SSL.Error, H2Error):
            self.close()
            return
        if self._unparsed > _MOST_UNPARSED:
            self.close()
        elif self.call and self.call is not before and self.call.has_news:
            self.call.fresh = True
            self._after(_WAIT_FOR_A_WELCOME, self.call.stop_waiting)
        elif not (self.call and self.call.fresh):
            self.flush()

    def pause_writing(self) -> None:
        self.paused = True

    def resume_writing(self) -> None:
        self.paused = False
        if self.call:
            self.call.writable.set()

    def flush_soon(self) -> None:
        """What is written in one turn of the loop shares a packet."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._flush_due = False
        data = self.http.data_to_send()
        if self._transport.is_closing() or (self._begun and not data):
            return
        try:
            data = self._tls.encrypt(data) if self._tls else data
        except SSL.Error:
            self._transport.abort()
            return
        if data:
            self._transport.write(data)
            delay_acknowledgements(self._socket)
            if self._transport.get_write_buffer_size() > _MOST_UNSENT:
                self._transport.abort()

    def close(self) -> None:
        self._drop_call()
        self.flush()
        self._transport.abort()

    def _handle(self, event: events.Event) -> None:
        call, stream = self.call, getattr(event, "stream_id", 0)
        if isinstance(event, events.RequestReceived):
            self._open(event.stream_id, dict(event.headers))
        elif isinstance(event, events.ConnectionTerminated):
            self.close()
        elif call is None or stream not in (0, call.stream):
            if isinstance(event, events.DataReceived):
                self.http.acknowledge_received_data(event.flow_controlled_length, stream)
        elif isinstance(event, events.StreamReset):
            self._drop_call()
            self._after(self._server.patience, self.close)
        else:
            call.hear(event)

    def _open(self, stream: int, headers: dict[Any, Any]) -> None:
        if self.call:
            self.http.reset_stream(stream, ErrorCodes.REFUSED_STREAM)
        elif headers.get(b":path") != _PATH:
            self._end(stream, _UNIMPLEMENTED, answered=False)
        else:
            self.call = call = Call(self, stream)
            call.task = self._loop.create_task(self._serve(call))
            self._cancel_timer()

    async def _serve(self, call: "Call") -> None:
        try:
            await self._server.handler(call)
        except Exception:
            log.exception("The stream from %s failed.", self.peer)
            call.status = _UNKNOWN
        if self.call is call:
            self.call = None
            call.break_off()
            self._end(call.stream, call.status, call.answered)
            self.flush()
            self._after(self._server.patience, self.close)

    def _end(self, stream: int, status: str, answered: bool) -> None:
        trailers = [*([] if answered else _RESPONSE), ("grpc-status", status)]
        self.http.send_headers(stream, trailers, end_stream=True)
        if not self.http.streams[stream].closed:
            self.http.reset_stream(stream)

    def _drop_call(self) -> None:
        if call := self.call:
            self.call = None
            call.break_off()
            call.task.cancel()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self._loop.call_later(seconds, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


class Call:
    """Messages in and out. The device may send only a window's worth more than has been read."""

    task: asyncio.Task[None]

    def __init__(self, connection: Connection, stream: int) -> None:
        self.stream, self.peer = stream, connection.peer
        self.status = _OK
        self.fresh = False
        """Its first message came with its opening, and the answer is due at any moment."""
        self.answered = False
        self.writable = asyncio.Event()
        self._readable = asyncio.Event()
        self._connection, self._http = connection, connection.http
        self._received = bytearray()
        self._unacknowledged = 0
        self._all_received = self._broken = self._uploading = False

    @property
    def has_news(self) -> bool:
        return bool(self._received)

    async def read(self) -> bytes:
        while not self._broken:
            try:
                if (message := take_message(self._received)) is not None:
                    return message
            except DecodeError:
                self.status = _RESOURCE_EXHAUSTED
                break
            if self._all_received:
                break
            self._ask_for_more()
            self._readable.clear()
            await self._readable.wait()
        raise Closed

    async def write(self, message: bytes) -> None:
        http, unsent = self._http, framed(message)
        while unsent:
            if self._broken:
                raise Closed
            if not self.answered:
                self.answered, self.fresh = True, False
                http.send_headers(self.stream, _RESPONSE)
            size = min(http.local_flow_control_window(self.stream), http.max_outbound_frame_size)
            if size <= 0 or self._connection.paused:
                self._connection.flush_soon()
                self.writable.clear()
                await self.writable.wait()
                continue
            http.send_data(self.stream, unsent[:size])
            if unsent := unsent[size:]:
                self._connection.flush()  # So that a full socket holds back the rest.
        self._connection.flush_soon()

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._received += event.data
            self._unacknowledged += event.flow_controlled_length
            self._readable.set()
        elif isinstance(event, events.StreamEnded):
            self._all_received = True
            self._readable.set()
        else:  # A window may have opened.
            self.writable.set()

    def stop_waiting(self) -> None:
        self.fresh = False
        self._connection.flush()

    def break_off(self) -> None:
        self._broken = True
        self._readable.set()
        self.writable.set()
        self._acknowledge()

    def _ask_for_more(self) -> None:
        if len(self._received) > 1024 and self.answered and not self._uploading:
            self._uploading = True
            for stream in (self.stream, None):
                self._http.increment_flow_control_window(_UPLOAD_WINDOW, stream)
        self._acknowledge()
        if not self.fresh:
            self._connection.flush_soon()

    def _acknowledge(self) -> None:
        size, self._unacknowledged = self._unacknowledged, 0
        self._http.acknowledge_received_data(size, self.stream)
