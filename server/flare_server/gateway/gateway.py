"""A run's `Transport` to its devices: its own gateway, those on a broker, or both."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Self

from flare_common.protocol import link
from flare_common.protocol.link import TIMING, Timing
from flare_server.fleet.register import Fleet
from flare_server.gateway.broker.address import Broker
from flare_server.gateway.connections import LIMITS, Limits, sweep_interval
from flare_server.gateway.directory import Directory
from flare_server.gateway.listener import listening
from flare_server.gateway.registrar import Registrar
from flare_server.transport import Event, GatewayState


class Gateway:
    """Serves from its own thread while its context is open. With no fleet it is insecure."""

    def __init__(
        self,
        listen: str | None,
        fleet: Fleet | None,
        *,
        broker: Broker | None = None,
        label: str | None = None,
        timing: Timing = TIMING,
        limits: Limits = LIMITS,
    ) -> None:
        """With a `label`, only devices that have it are reported."""
        self.port = 0
        self.states: Callable[[], list[GatewayState]] = list
        """Of the gateways on the broker."""
        self._listen, self._fleet, self._broker = listen, fleet, broker
        self._timing, self._limits = timing, limits
        self._directory = Directory(fleet.known_label(label) if fleet and label else None)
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
        self._loop.call_soon_threadsafe(self._directory.attach, deliver)

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        batch = list(frames)
        with suppress(RuntimeError):  # The loop has closed, so every node has left.
            self._loop.call_soon_threadsafe(self._directory.send, batch)

    def limit_frames(self, size: int) -> None:
        self._loop.call_soon_threadsafe(self._directory.limit_frames, min(size, link.FRAME_BYTES))

    async def _run(self) -> None:
        registrar = Registrar(self._fleet, self._directory)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(registrar.record_contacts)
            try:
                await self._open(stack)
            except Exception as error:
                await stack.aclose()
                self._started.set_exception(error)
                return
            for chore in (registrar.check_claims(), registrar.watch(sweep_interval(self._timing))):
                stack.callback(asyncio.create_task(chore).cancel)
            self._started.set_result(asyncio.get_running_loop())
            await self._closing.wait()

    async def _open(self, stack: AsyncExitStack) -> None:
        fleet, directory = self._fleet, self._directory
        if self._listen:
            credentials = fleet.credentials() if fleet else None
            own = listening(self._listen, credentials, self._timing, self._limits)
            connections, self.port = await stack.enter_async_context(own)
            connections.report_to(directory.open(connections))
        if self._broker:
            from flare_server.gateway.broker.serving import serving_gateways

            authority = fleet.authority if fleet else None
            hub = serving_gateways(self._broker, authority, directory, self._timing)
            self.states = (await stack.enter_async_context(hub)).states
