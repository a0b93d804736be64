"""One gRPC stream at the gateway: messages in, messages and frames out, and its end."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import ClassVar
from weakref import WeakSet

from google.protobuf.message import DecodeError

from flare_common.protocol.link import WIRE_VERSION, parts
from flare_common.protocol.wire.link_pb2 import Down, Refusal, Up
from flare_server.fleet.register import Refused
from flare_server.gateway.grpc_server import Call, Closed


class Stream:
    """The gateway's end of one device's stream."""

    alive: ClassVar[WeakSet["Stream"]] = WeakSet()

    def __init__(self, call: Call) -> None:
        self.alive.add(self)
        self._call = call
        self._outbox: deque[Down | bytes] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._refusal: Refusal.Reason | None = None
        self.peer = call.peer
        self.ended = asyncio.Event()
        self.heard = self.spoke = time.monotonic()

    async def read(self) -> Up:
        message = await self._call.read()
        if self.ended.is_set():
            raise Closed
        self.heard = time.monotonic()
        try:
            return Up.FromString(message)
        except DecodeError:
            raise Refused(Refusal.MALFORMED) from None

    def write(self, item: Down | bytes) -> None:
        """Queue a message or a whole frame. An idle stream has no writing task."""
        self._outbox.append(item)
        self.spoke = time.monotonic()
        if self._writer is None:
            self._writer = asyncio.create_task(self._drain())

    @property
    def writing(self) -> bool:
        return self._writer is not None

    def end(self, refusal: Refusal.Reason | None = None) -> None:
        if not self.ended.is_set():
            self._refusal = refusal
            self.ended.set()

    async def finish(self, patience: float) -> None:
        """Drop what is queued and give the device the reason, if there is one."""
        self.end()
        self._outbox.clear()
        if self._refusal is not None:
            version = WIRE_VERSION if self._refusal == Refusal.VERSION else 0
            self.write(Down(refusal=Refusal(reason=self._refusal, version=version)))
        if self._writer is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._writer, patience)

    async def _drain(self) -> None:
        try:
            while self._outbox:
                item = self._outbox.popleft()
                if isinstance(item, Down):
                    await self._call.write(item.SerializeToString())
                    continue
                for part, last in parts(item):
                    if self.ended.is_set():
                        break
                    message = Down(frame=part) if last else Down(part=part)
                    await self._call.write(message.SerializeToString())
        except Closed:
            self.end()
        finally:
            self._writer = None
