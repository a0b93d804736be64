"""The gateway: a `Transport` over one gRPC stream per device, served from its own thread."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import grpc

from flare_common.errors import FlareError, TransientError
from flare_common.protocol import link
from flare_common.protocol.link import TIMING, Timing
from flare_server.fleet.register import Fleet
from flare_server.gateway.connections import LIMITS, Connections, Limits
from flare_server.gateway.process import most_connections
from flare_server.transport import Event

_FLUSH_SECONDS = 2
_NEVER = 2**31 - 1


class Gateway:
    """Listens from entering the context until leaving it. With no fleet it is insecure."""

    def __init__(
        self,
        listen: str,
        fleet: Fleet | None,
        *,
        label: str | None = None,
        timing: Timing = TIMING,
        limits: Limits = LIMITS,
    ) -> None:
        """With a `label`, only devices that have it are reported."""
        label = fleet.known_label(label) if fleet and label else None
        self._host, self.port = link.split_address(listen)
        if self._host == "::" and not socket.has_dualstack_ipv6():
            self._host = "0.0.0.0"
        self._timing = timing
        self._most = most_connections(limits)
        self._connections = Connections(fleet, timing, limits, self._most, label)
        self._closing = asyncio.Event()
        self._started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run()), name="gateway", daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        self._loop = self._started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def attach(self, deliver: Callable[[Event], None]) -> None:
        self._loop.call_soon_threadsafe(self._connections.attach, deliver)

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        batch = list(frames)
        with suppress(RuntimeError):  # The loop has closed, so every node has left.
            self._loop.call_soon_threadsafe(self._connections.send, batch)

    def limit_frames(self, size: int) -> None:
        self._connections.frame_limit = min(size, link.FRAME_BYTES)

    async def _run(self) -> None:
        try:
            server = await self._start()
        except Exception as error:
            self._started.set_exception(error)
            return
        chores = asyncio.create_task(self._connections.watch())
        self._started.set_result(asyncio.get_running_loop())
        await self._closing.wait()
        chores.cancel()
        with suppress(asyncio.CancelledError):
            await chores
        await self._connections.close(_FLUSH_SECONDS)
        await server.stop(grace=1)

    async def _start(self) -> grpc.aio.Server:
        _check_port(self._host, self.port)
        handler: grpc.RpcMethodHandler[bytes, bytes]
        handler = grpc.stream_stream_rpc_method_handler(self._connections.serve)
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(link.SERVICE, {link.METHOD: handler})],
            options=_options(self._timing, self._most),
        )
        address = link.join_address(self._host, self.port)
        try:
            if own := self._connections.credentials:
                tls = grpc.ssl_server_credentials([(own.key, own.chain)])
                self.port = server.add_secure_port(address, tls)
            else:
                self.port = server.add_insecure_port(address)
        except RuntimeError as error:
            raise TransientError(f"Cannot listen on {address}. Try another --listen.") from error
        await server.start()
        return server


def _options(timing: Timing, connections: int) -> list[tuple[str, int]]:
    patience = round(timing.patience * 1000)
    return [
        ("grpc.so_reuseport", 0),
        # gRPC's own probes and pings would cost more than the rounds do.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.keepalive_time_ms", _NEVER),
        # Without probing, this window is what keeps an upload moving over long round trips.
        ("grpc.http2.lookahead_bytes", 256 * 1024),
        ("grpc.max_receive_message_length", link.MESSAGE_BYTES),
        ("grpc.max_concurrent_streams", 1),
        ("grpc.max_allowed_incoming_connections", connections),
        ("grpc.server_handshake_timeout_ms", patience),
        ("grpc.max_connection_idle_ms", patience),
        # A device back from a rest acknowledges our settings with its next message.
        ("grpc.http2.settings_timeout", round(timing.heartbeat * 1000) + patience),
        # Identity only: a small compressed message could unpack into a large one.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        ("grpc.enable_channelz", 0),
    ]


def _check_port(host: str, port: int) -> None:
    """gRPC does not say why it cannot bind."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family, dualstack_ipv6=host == "::").close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TransientError(
                f"Port {port} on {host} is taken. Stop what listens there, or change --listen."
            ) from None
        # At boot, the address or its name may only be late.
        late = error.errno == errno.EADDRNOTAVAIL or isinstance(error, socket.gaierror)
        raise (TransientError if late else FlareError)(
            f"Cannot listen on {host}, port {port}: {error.strerror}. "
            "Give --listen one of this machine's addresses, or start again once that one is up."
        ) from None
