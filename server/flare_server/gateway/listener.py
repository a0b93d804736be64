"""The gRPC server that devices dial."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from flare_common.errors import FlareError, TransientError
from flare_common.protocol import link
from flare_common.protocol.link import Timing
from flare_server.fleet.register import Credentials
from flare_server.gateway.connections import Connections, Limits
from flare_server.gateway.process import most_connections

_FLUSH_SECONDS = 2
_NEVER = 2**31 - 1


@asynccontextmanager
async def listening(
    listen: str, credentials: Credentials | None, timing: Timing, limits: Limits
) -> AsyncIterator[tuple[Connections, int]]:
    """Yields the streams that come, and the port. With no credentials it is insecure."""
    host, port = link.split_address(listen)
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    _check_port(host, port)
    most = most_connections(limits)
    connections = Connections(credentials, timing, limits, most)
    handler: grpc.RpcMethodHandler[bytes, bytes]
    handler = grpc.stream_stream_rpc_method_handler(connections.serve)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(link.SERVICE, {link.METHOD: handler})],
        options=_options(timing, most),
    )
    address = link.join_address(host, port)
    try:
        if credentials:
            tls = grpc.ssl_server_credentials([(credentials.key, credentials.chain)])
            port = server.add_secure_port(address, tls)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise TransientError(f"Cannot listen on {address}. Try another --listen.") from error
    await server.start()
    chores = asyncio.create_task(connections.watch())
    try:
        yield connections, port
    finally:
        chores.cancel()
        await connections.close(_FLUSH_SECONDS)
        await server.stop(grace=1)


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
