"""A loopback relay that counts the socket bytes of a link, and can make it slow or forgetful."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

SEGMENT = 1448
SLOW_BUFFER = 16_384


@dataclass
class _Lane:
    """One direction of the link, which all its connections share."""

    carried: int = 0
    free_at: float = 0.0


class Relay:
    """Forwards loopback connections to the port `target`.

    The link carries `rate` bytes a second each way, and a round trip takes `round_trip` seconds.
    Like a NAT it forgets, without a word, a connection that was idle for `forgets_after` seconds.
    Like a proxy it closes one that has been idle for `closes_after` seconds.
    """

    def __init__(
        self,
        target: int,
        rate: float | None = None,
        round_trip: float = 0.0,
        forgets_after: float | None = None,
        closes_after: float | None = None,
    ) -> None:
        self.target = target
        self.rate = rate
        self.round_trip = round_trip
        self.forgets_after = forgets_after
        self.closes_after = closes_after
        self.connections = 0
        self._open: set[asyncio.Timeout] = set()
        self._forgotten = 0
        self._up, self._down = _Lane(), _Lane()
        listener = self._socket()
        listener.bind(("127.0.0.1", 0))
        self.port: int = listener.getsockname()[1]
        listening: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(listener, listening),), daemon=True
        )
        self._thread.start()
        listening.result()

    @property
    def up(self) -> int:
        return self._up.carried

    @property
    def down(self) -> int:
        return self._down.carried

    @property
    def total(self) -> int:
        return self.up + self.down

    def forget(self) -> None:
        """Silently drop whatever the present connections carry from now on."""
        self._forgotten = self.connections

    def cut(self) -> None:
        """Close the present connections."""
        for limit in [*self._open]:
            self._loop.call_soon_threadsafe(limit.reschedule, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _socket(self) -> socket.socket:
        made = socket.socket()
        made.setblocking(False)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.rate:
            # Loopback would swallow megabytes at once, and the sender's timeouts would start early.
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT)
            made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SLOW_BUFFER)
        return made

    async def _serve(self, listener: socket.socket, listening: Future[None]) -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, sock=listener, limit=SLOW_BUFFER)
        listening.set_result(None)
        await self._closing.wait()
        server.close()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        remembers, far, writers = self._memory(self.connections), self._socket(), [writer]
        with suppress(OSError, asyncio.CancelledError):
            await asyncio.sleep(self.round_trip)  # TCP's handshake.
            await self._loop.sock_connect(far, ("127.0.0.1", self.target))
            far_reader, far_writer = await asyncio.open_connection(sock=far, limit=SLOW_BUFFER)
            writers.append(far_writer)
            async with asyncio.timeout(self.closes_after) as limit:
                self._open.add(limit)
                try:
                    await asyncio.gather(
                        self._pump(reader, far_writer, self._up, remembers, limit),
                        self._pump(far_reader, writer, self._down, remembers, limit),
                    )
                finally:
                    self._open.remove(limit)
        for end in writers:
            end.close()
        if len(writers) == 1:
            far.close()

    def _memory(self, number: int) -> Callable[[], bool]:
        """Returns a function that notes traffic on a connection, and says if it is still known."""
        last, known = time.monotonic(), True

        def remembers() -> bool:
            nonlocal last, known
            idle, last = time.monotonic() - last, time.monotonic()
            if number <= self._forgotten or (self.forgets_after and idle > self.forgets_after):
                known = False
            return known

        return remembers

    async def _pump(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        lane: _Lane,
        remembers: Callable[[], bool],
        limit: asyncio.Timeout,
    ) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(maxsize=256)
        delivering = asyncio.create_task(self._deliver(in_flight, writer, lane))
        with suppress(OSError):
            while data := await reader.read(SEGMENT if self.rate else 1 << 18):
                if self.closes_after and not limit.expired():
                    limit.reschedule(self._loop.time() + self.closes_after)
                if remembers():
                    await self._send(data, lane, in_flight)
        if remembers():
            await self._send(b"", lane, in_flight)
            await delivering
        delivering.cancel()

    async def _send(
        self, data: bytes, lane: _Lane, in_flight: asyncio.Queue[tuple[float, bytes]]
    ) -> None:
        seconds = len(data) / self.rate if self.rate else 0
        lane.free_at = sent_at = max(lane.free_at, time.monotonic()) + seconds
        await in_flight.put((sent_at + self.round_trip / 2, data))
        if self.rate:
            # Reading a little ahead keeps the link full when this thread wakes late.
            await _sleep_until(sent_at - SLOW_BUFFER / 4 / self.rate)

    async def _deliver(
        self,
        in_flight: asyncio.Queue[tuple[float, bytes]],
        writer: asyncio.StreamWriter,
        lane: _Lane,
    ) -> None:
        while True:
            due, data = await in_flight.get()
            await _sleep_until(due)
            if not data:
                return writer.close()
            lane.carried += len(data)
            with suppress(OSError):
                if not writer.is_closing():
                    writer.write(data)
                    await writer.drain()


async def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        await asyncio.sleep(seconds)
