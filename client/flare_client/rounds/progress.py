"""What a device shows of its downloads and its rounds."""

import logging

from flare_common.console.progress import Meter
from flare_common.console.units import format_size
from flare_common.model.layout import BLOCK_BYTES
from flare_common.protocol.blocks import block_bytes
from flare_common.protocol.buffers import payload_bytes
from flare_common.protocol.wire import round_pb2 as wire

log = logging.getLogger(__name__)


class DownloadProgress:
    """A bar for the blocks of a model."""

    def __init__(self) -> None:
        self._meter = Meter(log)
        self._blocks = self._bytes = 0

    def __call__(self, request: wire.Request) -> None:
        if not request.blocks:
            return
        self._blocks += len(request.blocks)
        self._bytes += sum(map(block_bytes, request.blocks))
        total, size = self._blocks + request.blocks_left, format_size(self._bytes)
        if request.blocks_left:
            # The server counts blocks, and the last of each tensor is short.
            most = format_size(self._bytes + request.blocks_left * BLOCK_BYTES)
            detail = f"{100 * self._blocks // total}%, {size} of at most {most}"
            self._meter.show("Downloading the model", detail, self._blocks, total)
        else:
            self._meter.show("Downloaded the model", size, total, total)
            self._blocks = self._bytes = 0


class RoundProgress:
    """A device is not told when the run will end, so its bar has no end either."""

    def __init__(self) -> None:
        self._meter = Meter(log)
        self._up = self._down = 0

    def __call__(self, request: wire.Request, reply: wire.Reply) -> None:
        self._up += len(reply.update.payload) + reply.scores.ByteSize()
        self._up += payload_bytes(reply.buffers)
        self._down += sum(map(len, request.deltas)) + sum(map(block_bytes, request.blocks))
        self._down += payload_bytes(request.buffers)
        self._down += sum(map(len, request.train.recovery.updates.values()))
        if reply.HasField("update"):
            round, loss = request.round + 1, f"loss {reply.update.loss:.4g}"
            figure = f"ε {reply.update.epsilon:.3g}" if reply.update.epsilon else loss
            self._meter.show(f"Round {round}", f"{figure}, {self._traffic()}", round, None)
        elif request.HasField("finish") and reply.HasField("done"):
            self._meter.show(f"Finished with round {request.round}", self._traffic(), 1, 1)

    def _traffic(self) -> str:
        return f"payload so far {format_size(self._up)} up, {format_size(self._down)} down"
