"""A `Transport` over any Flower `Grid`, such as a SuperLink's with its stock SuperNodes."""

import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import zip_longest
from typing import Self

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from flare_common.errors import TransientError, printable
from flare_common.flower.frames import content_with, frame_in
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.transport import Event, Joined, Left, Received

log = logging.getLogger(__name__)

ROLL_CALL_EVERY = 3.0
SHORTEST_PAUSE = 0.005
LONGEST_PAUSE = 1.0
PAUSE_SHARE = 0.2
"""A grid can only be polled. The pause is this share of how long nothing has happened."""
LONGEST_RETRY = 60.0
FORGIVEN_AFTER = 120.0
UNAUTHORIZED = 401
ADVICE = "(does its ClientApp have mods=[flare_mod]?)"


class GridTransport:
    """Talks to the grid from one thread of its own, from `attach` until the context ends."""

    def __init__(self, grid: Grid, stop: threading.Event | None = None) -> None:
        """`stop` is set if the SuperLink no longer knows this run. Leaving then raises."""
        self._grid = grid
        self._stop = stop or threading.Event()
        self._dismissed = False
        self._outbox: queue.SimpleQueue[list[tuple[int, bytes]]] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="grid", daemon=True)
        self._frame_limit = math.inf
        self._joined: set[int] = set()
        self._understood: set[int] = set()
        self._asked: dict[str, int] = {}
        """The node of each message that awaits a reply."""
        self._failures: Counter[int] = Counter()
        self._retry_at: dict[int, float] = {}
        self._causes: dict[int, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closing.set()
        self._outbox.put([])
        if self._thread.is_alive():
            self._thread.join(timeout=5)  # Flower retries an unreachable SuperLink without end.
        if self._dismissed and kind is None:
            raise TransientError("The SuperLink has stopped or lost this run. Run it again.")

    def attach(self, deliver: Callable[[Event], None]) -> None:
        self._deliver = deliver
        self._thread.start()

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        self._outbox.put(list(frames))

    def limit_frames(self, size: int) -> None:
        self._frame_limit = size

    def _work(self) -> None:
        roll_call_at, busy_at = 0.0, time.monotonic()
        while not self._closing.is_set():
            try:
                if time.monotonic() >= roll_call_at:
                    self._call_roll()
                    roll_call_at = time.monotonic() + ROLL_CALL_EVERY
                pause = max(0, roll_call_at - time.monotonic())
                if self._asked:
                    quiet = PAUSE_SHARE * (time.monotonic() - busy_at)
                    pause = min(pause, max(quiet, SHORTEST_PAUSE), LONGEST_PAUSE)
                with suppress(queue.Empty):
                    self._push(self._outbox.get(timeout=pause))
                    busy_at = time.monotonic()
                    continue
                if self._asked:
                    self._pull()
            except Exception as error:  # Each kind of grid has its own.
                # Flower may leave such a ServerApp running, in the way of the one that resumes.
                if UNAUTHORIZED in map(_http_status, (error, error.__cause__)):
                    self._dismissed = True
                    self._stop.set()
                    return
                log.warning("Flower's grid failed: %s. Trying again.", printable(repr(error)))
                for node in list(self._joined):
                    self._leave(node)
                self._closing.wait(ROLL_CALL_EVERY)

    def _call_roll(self) -> None:
        present, now = set(self._grid.get_node_ids()), time.monotonic()
        for node in self._joined - present:
            self._leave(node)
        for node in present - self._joined:
            if now >= self._retry_at.get(node, 0):
                self._joined.add(node)
                self._deliver(Joined(node))

    def _push(self, frames: list[tuple[int, bytes]]) -> None:
        frames = [(node, frame) for node, frame in frames if node in self._joined]
        messages = [Message(content_with(frame), node, _type_of(frame)) for node, frame in frames]
        ids = list(self._grid.push_messages(messages)) if messages else []
        if len(ids) != len(frames):
            ids = []  # Some grids leave out what they refuse, so nothing tells which id is whose.
        for (node, _), id in zip_longest(frames, ids):
            if id:
                self._asked[id] = node
            else:
                self._fail(node, "the grid did not take its message")

    def _pull(self) -> None:
        for reply in self._grid.pull_messages(list(self._asked)):
            node = self._asked.pop(reply.metadata.reply_to_message_id, None)
            if node is None:
                continue
            if reply.has_error():
                cause = reply.error.reason or f"Flower's error {reply.error.code}"
                self._fail(node, cause if node in self._understood else f"{cause:.200} {ADVICE}")
            elif (frame := frame_in(reply)) is None:
                self._fail(node, f"its reply holds no frame {ADVICE}")
            elif len(frame) > self._frame_limit:
                self._fail(node, f"its reply is {len(frame)} B, over {self._frame_limit} B")
            else:
                self._understood.add(node)
                self._deliver(Received(node, frame))

    def _fail(self, node: int, cause: str) -> None:
        """End the node's session. A later roll call begins a new one."""
        if self._causes.get(node) != (cause := printable(cause)):
            log.warning("Node %d failed, and will be asked again: %s", node, cause)
        self._causes[node] = cause
        now = time.monotonic()
        if now > self._retry_at.get(node, 0) + FORGIVEN_AFTER:
            self._failures[node] = 0
        self._retry_at[node] = now + min(2 ** min(self._failures[node], 10) - 1, LONGEST_RETRY)
        self._failures[node] += 1
        self._leave(node)

    def _leave(self, node: int) -> None:
        self._joined.discard(node)
        self._asked = {id: other for id, other in self._asked.items() if other != node}
        self._deliver(Left(node))


def _http_status(error: BaseException | None) -> int:
    """Flower raises the HTTP error itself, or one of its own from that."""
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def _type_of(frame: bytes) -> str:
    """Flower picks the app's handler by the message's type, before any mod sees it."""
    validates = wire.Request.FromString(frame).HasField("validate")
    return MessageType.EVALUATE if validates else MessageType.TRAIN
