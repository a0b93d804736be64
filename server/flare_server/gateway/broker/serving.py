"""The two ways to be on a broker: as the run, and as `flare-server gateway`."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from flare_common.errors import TransientError
from flare_common.protocol.link import TIMING, Timing, join_address, split_address
from flare_server.fleet.register import Credentials
from flare_server.gateway.broker.address import Broker
from flare_server.gateway.broker.bus import Bus, TwinError
from flare_server.gateway.broker.gateway_end import GatewayEnd
from flare_server.gateway.broker.run_end import RUN, RunEnd
from flare_server.gateway.broker.trunk import beat
from flare_server.gateway.connections import LIMITS, Limits
from flare_server.gateway.directory import Directory
from flare_server.gateway.listener import listening

log = logging.getLogger(__name__)

_STOP_CHECK = 0.1


@asynccontextmanager
async def serving_gateways(
    broker: Broker, authority: bytes | None, directory: Directory, timing: Timing
) -> AsyncIterator[RunEnd]:
    """Seat the devices of every gateway that calls."""
    end = RunEnd(directory, timing)
    bus = Bus(broker, broker.subject(authority), RUN, end, beat(timing))
    await _first_connection(bus)
    async with bus.carrying():
        yield end


async def serve_devices(
    broker: Broker,
    listen: str,
    credentials: Credentials | None,
    stop: threading.Event,
    timing: Timing = TIMING,
    limits: Limits = LIMITS,
) -> None:
    """Be a gateway until `stop` is set. With no credentials it is insecure."""

    async def until(condition: Callable[[], bool]) -> None:
        while not (condition() or stop.is_set()):
            await asyncio.sleep(_STOP_CHECK)

    end = GatewayEnd(_name(listen), timing, time.monotonic())
    prefix = broker.subject(credentials.authority if credentials else None)
    bus = Bus(broker, prefix, str(end.number), end, beat(timing))
    await _first_connection(bus)
    async with bus.carrying():
        while not stop.is_set():
            async with listening(listen, credentials, timing, limits) as (connections, port):
                log.info("Listening on port %d.", port)
                end.serve(connections, time.monotonic())
                await until(lambda: time.monotonic() - end.run_heard > timing.patience)
            if not stop.is_set():
                # A closed port costs a device less than a handshake, and sends it to another.
                log.warning(
                    "No run of this fleet is on the broker. The port is closed until one is."
                )
                end.serve(None, time.monotonic())
                await until(lambda: end.linked)


async def _first_connection(bus: Bus) -> None:
    """A broker that is away is waited for. One that will not do is an error."""
    try:
        await bus.connect()
    except TransientError as error:
        if isinstance(error, TwinError):
            raise


def _name(listen: str) -> str:
    host, port = split_address(listen)
    return join_address(socket.gethostname() if host in ("::", "0.0.0.0") else host, port)
