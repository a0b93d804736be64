"""The gateway as a Flower `Grid`, for any strategy and `flare-client --app` devices."""

import secrets
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from flare_common.errors import printable
from flare_common.flower.app_terms import FLOWER_MESSAGE, AppTerms
from flare_common.flower.internals import (
    ErrorCode,
    Run,
    act_as_server_app,
    read_message,
    set_message_id,
    write_message,
)
from flare_common.protocol.link import FRAME_BYTES
from flare_server.fleet.register import Fleet
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Event, Joined, Received

FAREWELL_SECONDS = 10.0
FAREWELL = FLOWER_MESSAGE


class GatewayGrid(Grid):
    """Listens from entering the context. Leaving it without an error ends the devices' run.

    A frame is the marker, a line of JSON with the run config, and Flower's serialised message.
    A device that goes away answers what it was sent with Flower's NODE_UNAVAILABLE.
    """

    def __init__(
        self,
        listen: str,
        *,
        fleet: str | Path | None = None,
        insecure: bool = False,
        run_config: Mapping[str, Any] | None = None,
        reply_limit: int = FRAME_BYTES,
    ) -> None:
        self._gateway = Gateway(listen, None if insecure else Fleet(fleet))
        self._reply_limit = reply_limit
        terms = AppTerms(dict(run_config or {})).write()
        self._heading = FLOWER_MESSAGE + terms.encode() + b"\n"
        self._run = act_as_server_app(secrets.randbits(63))
        self._changed = threading.Condition()
        self._queues: dict[int, deque[Message | None]] = {}
        """For each node that is there, its messages. The first is out. None is the farewell."""
        self._awaited: set[str] = set()
        self._replies: dict[str, Message] = {}
        self._stack = ExitStack()

    @property
    def port(self) -> int:
        return self._gateway.port

    def __enter__(self) -> Self:
        self._stack.enter_context(self._gateway).limit_frames(self._reply_limit)
        self._gateway.attach(self._hear)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack, self._changed:
            if kind is None:
                for node in self._queues:
                    self._enqueue(node, None)
                self._changed.wait_for(lambda: not any(self._queues.values()), FAREWELL_SECONDS)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        with self._changed:
            return list(self._queues)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            set_message_id(message, id := secrets.token_hex(8))
            ids.append(id)
            with self._changed:
                self._awaited.add(id)
                if message.metadata.dst_node_id in self._queues:
                    self._enqueue(message.metadata.dst_node_id, message)
                else:
                    self._settle(message, _unavailable())
        return ids

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> list[Message]:
        """Flower has both names for the ids. With none, this gives every reply."""
        ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        with self._changed:
            wanted = [*self._replies] if ids is None else ids
            return [self._replies.pop(id) for id in wanted if id in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids = self.push_messages(messages)
        with self._changed:
            self._changed.wait_for(lambda: self._awaited.isdisjoint(ids), timeout)
            self._awaited.difference_update(ids)  # Late replies would otherwise pile up.
            return self.pull_messages(ids)

    def _enqueue(self, node: int, message: Message | None) -> None:
        self._queues[node].append(message)
        if len(self._queues[node]) == 1:
            self._send_next(node)

    def _send_next(self, node: int) -> None:
        queue = self._queues[node]
        while queue and queue[0] and queue[0].metadata.message_id not in self._awaited:
            queue.popleft()
        if queue:
            frame = self._heading + write_message(queue[0]) if queue[0] else FAREWELL
            self._gateway.send([(node, frame)])

    def _hear(self, event: Event) -> None:
        with self._changed:
            if not isinstance(event, Received):
                for message in self._queues.pop(event.node, ()):
                    self._settle(message, _unavailable())
                if isinstance(event, Joined):
                    self._queues[event.node] = deque()
            elif queue := self._queues.get(event.node):
                if message := queue.popleft():
                    self._settle(message, _outcome(event.frame))
                self._send_next(event.node)
            self._changed.notify_all()

    def _settle(self, message: Message | None, outcome: RecordDict | Error) -> None:
        if message and (id := message.metadata.message_id) in self._awaited:
            self._awaited.remove(id)
            # Made here, so that a device cannot claim to be another.
            self._replies[id] = Message(outcome, reply_to=message)


def _unavailable() -> Error:
    return Error(ErrorCode.NODE_UNAVAILABLE, "The device is not connected.")


def _outcome(frame: bytes) -> RecordDict | Error:
    if not frame.startswith(FLOWER_MESSAGE):
        return Error(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, "The device was started without --app.")
    try:
        reply = read_message(frame.removeprefix(FLOWER_MESSAGE))
        if reply.has_error():
            return Error(reply.error.code, printable(reply.error.reason or ""))
        return reply.content
    except Exception as error:  # Flower's parser has no error of its own.
        return Error(ErrorCode.UNKNOWN, f"Its reply cannot be read: {printable(repr(error))}")
