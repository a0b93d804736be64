"""The gRPC server that devices dial."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from flare_common.errors import FlareError, TransientError
from flare_common.protocol import link
from flare_common.protocol.framing import delay_acknowledgements
from flare_common.protocol.link import Timing
from flare_server.fleet.register import Credentials
from flare_server.gateway.connections import Connections, Limits
from flare_server.gateway.grpc_server import Connection, GrpcServer
from flare_server.gateway.process import most_connections
from flare_server.gateway.tls import tls_context

_FLUSH_SECONDS = 2


@asynccontextmanager
async def listening(
    listen: str, credentials: Credentials | None, timing: Timing, limits: Limits
) -> AsyncIterator[tuple[Connections, int]]:
    """Yields the streams that come, and the port. With no credentials it is insecure."""
    host, port = link.split_address(listen)
    most = most_connections(limits)
    connections = Connections(credentials, timing, limits, most)
    tls = tls_context(credentials) if credentials else None
    server = GrpcServer(connections.serve, tls, most, timing.patience)
    loop, sockets, acceptors = asyncio.get_running_loop(), _bind(host, port), []
    for bound in sockets:
        acceptors.append(await loop.create_server(lambda: Connection(server), sock=bound))
        # asyncio's own backlog is also how many it accepts at once, so that one stays small.
        bound.listen(socket.SOMAXCONN)
        delay_acknowledgements(bound)  # Connections inherit it.
    chores = asyncio.create_task(connections.watch())
    try:
        yield connections, sockets[0].getsockname()[1]
    finally:
        chores.cancel()
        await connections.close(_FLUSH_SECONDS)
        for acceptor in acceptors:
            acceptor.close()
        await server.stop(grace=1)


def _bind(host: str, port: int) -> list[socket.socket]:
    """A socket for each address of the host. Either wildcard stands for IPv4 and IPv6."""
    if everywhere := host in ("::", "0.0.0.0"):
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        (family, *_, address), *others = dict.fromkeys(found)
        both = everywhere and family == socket.AF_INET6
        sockets = [socket.create_server(address, family=family, dualstack_ipv6=both)]
        port = sockets[0].getsockname()[1]
        for family, *_, address in others:
            with suppress(OSError):  # A name may list an address of a family that is off.
                sockets.append(socket.create_server((address[0], port), family=family))
        return sockets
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
