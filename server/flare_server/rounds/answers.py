"""The job that is put to the fleet, and what comes back."""

import logging
import math
from bisect import insort
from dataclasses import dataclass, field
from typing import Literal

from flare_common import codec
from flare_common.errors import printable
from flare_common.model.entries import Entries
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.aggregation import influence
from flare_server.storage.journal import DeviceRecord
from flare_server.storage.run import Arrival, Run

log = logging.getLogger(__name__)

Job = Literal["train", "calibrate", "validate", "finish"]
LARGEST_NORM = 1e18


@dataclass(eq=False)
class Poll:
    """One job, put to the fleet."""

    job: Job
    round: int
    """The model's, when the poll opened."""
    awaited: set[DeviceRecord]
    invited: set[DeviceRecord] | None = None
    """None means whoever is there or comes."""
    quiet_until: float = 0
    """Once a device has answered, it is asked nothing more before then."""
    limit: int = 0
    """The longest update."""
    answers: dict[DeviceRecord, wire.Reply] = field(default_factory=dict)


class Answers:
    def __init__(self, run: Run) -> None:
        self.poll: Poll | None = None
        self.arrivals: dict[DeviceRecord, Arrival] = {}
        self.seconds: list[float] = []
        """How long the arrivals took, in rising order."""
        self._run = run
        self._up_bytes = 0
        self._down_bytes: int = run.facts.get("unreported_down_bytes", 0)

    def wanted_from(self, device: DeviceRecord) -> Poll | None:
        """The open poll, if the device owes it an answer."""
        poll = self.poll
        if poll is None or device in poll.answers:
            return None
        if poll.job == "train" and device in self.arrivals:
            return None
        return poll if poll.invited is None or device in poll.invited else None

    def take(self, device: DeviceRecord, poll: Poll, reply: wire.Reply, seconds: float) -> bool:
        """Take in the answer to `poll`, which may have closed. Returns whether it is an update."""
        size = len(reply.update.payload) + sum(map(len, reply.buffers.tensors.values()))
        self.count_traffic(device, up=size + reply.scores.ByteSize())
        self._run.mark(device, "ready")
        arrived = False
        if reply.HasField("failure"):
            self.blame(device, reply.failure.text)
        elif reply.HasField("skipped"):
            if poll.job == "train":
                device.note = printable(reply.skipped)
                self._run.mark(device, "sitting out")
        elif poll.job == "finish":
            device.finished = poll.round
            self._run.mark(device, "finished")
        elif poll.job == "train":
            arrived = self._take_update(device, poll, reply.update, seconds)
        # A late update counts in the open round, and late buffers serve if the model is the same.
        now = self.poll
        still_good = arrived or (reply.HasField("buffers") and poll.round == self._run.round)
        if now and (now is poll or (now.job == poll.job and still_good)):
            now.answers[device] = reply
            now.awaited.discard(device)
        return arrived

    def sound_updates(self) -> int:
        """Decode what has arrived, refusing what is malformed, and count what is left."""
        fresh = [arrival for arrival in self.arrivals.values() if arrival.entries is None]
        decoded = codec.decode_many([a.message.payload for a in fresh], self._run.layout.size)
        for arrival, entries in zip(fresh, decoded, strict=True):
            if not isinstance(entries, Entries):
                self._refuse(arrival.device, wire.Failure(text=str(entries)))
                continue
            arrival.entries, arrival.norm = entries, influence.norm(entries)
            if arrival.norm > LARGEST_NORM:
                # If every device's are, training has diverged short of infinity.
                failure = wire.Failure(text="its values are absurdly large", diverged=True)
                self._refuse(arrival.device, failure)
        return len(self.arrivals)

    def take_arrivals(self) -> list[Arrival]:
        arrivals, self.arrivals, self.seconds = list(self.arrivals.values()), {}, []
        return arrivals

    def count_traffic(self, device: DeviceRecord, *, up: int = 0, down: int = 0) -> None:
        self._up_bytes += up
        self._down_bytes += down
        device.up_bytes += up
        device.down_bytes += down

    def take_traffic(self) -> dict[str, int]:
        traffic = {"up_bytes": self._up_bytes, "down_bytes": self._down_bytes}
        self._up_bytes = self._down_bytes = 0
        return traffic

    def blame(self, device: DeviceRecord, cause: str) -> None:
        cause = printable(cause)
        if device.note != cause:
            log.warning("Device %s: %s", device.name, cause)
        device.errors += 1
        device.note = cause
        self._run.mark(device, "failed")

    def _take_update(
        self, device: DeviceRecord, poll: Poll, update: wire.Update, seconds: float
    ) -> bool:
        if len(update.payload) > poll.limit:
            self.blame(device, f"its update is {len(update.payload)} B, over {poll.limit} B")
            return False
        if not math.isfinite(update.loss):
            self.blame(device, "its loss is not finite")
            return False
        self.arrivals[device] = Arrival(device, poll.round + 1, update)
        insort(self.seconds, seconds)
        device.seconds, device.examples = seconds, update.examples
        device.residual_norm = update.residual_norm if math.isfinite(update.residual_norm) else 0
        return True

    def _refuse(self, device: DeviceRecord, failure: wire.Failure) -> None:
        self.blame(device, f"its update was refused: {failure.text}")
        del self.arrivals[device]
        if self.poll:
            self.poll.answers[device] = wire.Reply(failure=failure)
