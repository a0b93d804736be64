"""Bringing a replica to the global model, by deltas or by blocks, whichever is smaller.

Blocks come from the live model, each request bringing the deltas since the last. What a device
has downloaded so stays current, and a download resumes from whatever its digests show.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flare_common.model.digest import Digests
from flare_common.protocol.blocks import block_bytes, write_block
from flare_common.protocol.brief import read_digests
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.storage.run import Run

DELTAS_PER_REQUEST = 16
"""A request may always hold as much as this many deltas, or a device could never gain on them."""
SHARED_BYTES = 64_000_000


@dataclass(slots=True)
class CatchUp:
    """How far one device's replica has come."""

    round: int
    """The replica's, once it has applied what was sent."""
    chunk: int
    missing: list[int] = field(default_factory=list)
    """Blocks, the next one last."""
    expected: Digests | None = None
    """The blocks' digests at that round."""

    def fill(self, request: wire.Request, run: Run) -> int:
        """Add the next step, with a digest if it is the last. Returns its payload bytes."""
        model, layout = run.model, run.layout
        room = max(self.chunk, DELTAS_PER_REQUEST * len(model.delta))
        deltas = self._deltas(run, room)
        if deltas is None:
            deltas, self.round = [], run.round
            # Where all of it fits, asking which blocks differ would only cost a round trip.
            fits = 4 * layout.size <= room
            self.missing = [*reversed(range(len(layout.block_starts) if fits else 0))]
        request.deltas.extend(deltas)
        request.round = self.round = self.round + len(deltas)
        size = sum(map(len, deltas))
        if self.round < run.round:
            return size
        room += size
        while self.missing and size < room:
            block = write_block(model.replica, self.missing.pop(), run.grids)
            request.blocks.append(block)
            size += block_bytes(block)
        request.blocks_left = len(self.missing)
        if not self.missing:
            request.digest, self.expected = model.digest, model.replica.digests
        return size

    def compare(self, digests: bytes, run: Run) -> None:
        differing = np.flatnonzero(read_digests(digests, run.layout) != self.expected)
        if self.expected is None or not len(differing):
            raise ValueError("the digests show no difference")
        self.missing = differing[::-1].tolist()

    def _deltas(self, run: Run, room: int) -> list[bytes] | None:
        if self.round == run.round:
            return []
        if self.round == run.round - 1:
            return [run.model.delta]
        size = run.journal.delta_bytes_after(self.round) if self.round < run.round else None
        if size is None or size > 4 * run.layout.size:
            return None
        return run.journal.deltas_after(self.round, room)


class Step(NamedTuple):
    """The part of a request that brings a replica nearer to the model, serialised."""

    fields: bytes
    size: int
    """Of its payload."""
    expected: Digests | None
    """None unless it is the last, and carries the digest."""


class Steps:
    """Devices that lack the same deltas share one step, which is made once a round."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._round, self._room = -1, 0
        self._shared: dict[tuple[int, int], Step] = {}

    def next_for(self, catch_up: CatchUp) -> Step:
        run, key, by_deltas = self._run, (catch_up.round, catch_up.chunk), not catch_up.missing
        if self._round != run.round:
            self._round, self._room, self._shared = run.round, SHARED_BYTES, {}
        if by_deltas and (step := self._shared.get(key)):
            catch_up.round, catch_up.expected = self._round, step.expected
            return step
        size = catch_up.fill(request := wire.Request(), run)
        last = request.HasField("digest")
        step = Step(request.SerializeToString(), size, catch_up.expected if last else None)
        if by_deltas and last and not request.blocks and size <= self._room:
            self._shared[key], self._room = step, self._room - size
        return step
