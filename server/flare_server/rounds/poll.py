"""The job that is put to the fleet, and what comes back."""

import logging
import math
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flare_common import codec
from flare_common.errors import printable
from flare_common.model.entries import Entries
from flare_common.protocol import clues
from flare_common.protocol.buffers import payload_bytes
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.aggregation import influence
from flare_server.aggregation.influence import Contribution
from flare_server.storage import privacy
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

Job = Literal["train", "calibrate", "validate", "finish"]
LARGEST_NORM = 1e18
_ARRIVED = wire.Reply(update=wire.Update())
"""Stands among the answers for an update that is among the arrivals."""


@dataclass(eq=False)
class Poll:
    """One job, put to the fleet."""

    job: Job
    round: int
    """The model's, when the poll opened."""
    invited: set[DeviceRecord] | None = None
    """None means whoever is there or comes."""
    held_back: set[DeviceRecord] = field(default_factory=set)
    """Left out all the same, as they cannot afford it."""
    quiet_until: float = 0
    """Once a device has answered, it is asked nothing more before then."""
    limit: int = 0
    """The longest update."""
    awaited: set[DeviceRecord] = field(default_factory=set)
    answers: dict[DeviceRecord, wire.Reply] = field(default_factory=dict)
    configs: dict[DeviceRecord | None, str] = field(default_factory=dict)
    """What a strategy has changed for this job. The one under None is for all who have none."""
    inspected: bool = False
    """A strategy reads the replies and the model, so it needs apps' metrics and the buffers."""
    metrics: dict[str, float] | None = None
    """What a strategy has made of the devices' scores."""


class Turn(NamedTuple):
    """A point in the run at which a strategy may look at a poll and change it."""

    step: Literal["configure", "aggregate", "aggregated", "reported"]
    poll: Poll


Phase = Iterator[float | Turn]
"""A part of the run. It yields its turns, and the time by which it wants to look again."""


@dataclass(slots=True)
class Traffic:
    """Bytes of payload."""

    up: int = 0
    down: int = 0


class Polls:
    """Owns the open poll, and the updates that wait for a round to close."""

    def __init__(self, run: Run) -> None:
        self.current: Poll | None = None
        self.arrivals: dict[DeviceRecord, Contribution] = {}
        self.seconds: list[float] = []
        """How long the arrivals took, in rising order."""
        self._run = run
        self._up_bytes = 0
        self._down_bytes = run.journal.facts.unreported_down_bytes
        self._itemised: defaultdict[DeviceRecord, Traffic] | None = None

    def open(self, poll: Poll, awaited: set[DeviceRecord]) -> None:
        self.current = poll
        poll.awaited = set(filter(self.wanted_from, awaited))

    def close(self) -> None:
        self.current = None

    @property
    def trains(self) -> bool:
        return self.current is not None and self.current.job == "train"

    def wanted_from(self, device: DeviceRecord) -> Poll | None:
        """The open poll, if the device owes it an answer."""
        poll = self.current
        if poll is None or device in poll.answers or device in poll.held_back:
            return None
        if poll.job == "train" and device in self.arrivals:
            return None
        return poll if poll.invited is None or device in poll.invited else None

    def excuse(self, device: DeviceRecord) -> None:
        """Wait no longer for this device."""
        if self.current:
            self.current.awaited.discard(device)

    def take(self, device: DeviceRecord, poll: Poll, reply: wire.Reply, seconds: float) -> bool:
        """Take in the answer to `poll`, which may have closed. Returns whether it is an update."""
        roster, outcome, arrived = self._run.devices, reply.WhichOneof("outcome"), False
        if outcome == "update":
            arrived = self._take_update(device, poll, reply.update, seconds)
        elif outcome == "failure":
            self.blame(device, reply.failure.text)
        elif outcome == "skipped":
            if poll.job == "train":
                device.note = printable(reply.skipped)
                roster.conclude(device, "sitting out")
        elif poll.job == "finish":
            device.finished = poll.round
            roster.conclude(device, "finished")
        else:
            self.count_traffic(device, up=payload_bytes(reply.buffers) + reply.scores.ByteSize())
        # A late update counts in the open round, and late buffers serve if the model is the same.
        now = self.current
        still_good = arrived or (outcome == "buffers" and poll.round == self._run.round)
        if now and (now is poll or (now.job == poll.job and still_good)):
            now.answers[device] = _ARRIVED if arrived else reply
            now.awaited.discard(device)
        return arrived

    def decode_arrivals(self) -> None:
        """Decode and check what has arrived, and refuse what is malformed."""
        fresh = {device: sent for device, sent in self.arrivals.items() if sent.entries is None}
        payloads = [sent.payload for sent in fresh.values()]
        decoded = codec.decode_many(payloads, self._run.layout.size)
        sound = {}
        for (device, sent), entries in zip(fresh.items(), decoded, strict=True):
            if isinstance(entries, Entries):
                sent.entries, sound[device] = entries, entries.values
            else:
                self._refuse(device, wire.Failure(text=str(entries)))
        for device, norm in zip(sound, influence.norms([*sound.values()]), strict=True):
            fresh[device].norm = norm
            if norm > LARGEST_NORM:
                # If every device's are, training has diverged short of infinity.
                failure = wire.Failure(text="its values are absurdly large", diverged=True)
                self._refuse(device, failure)

    def take_arrivals(self) -> dict[DeviceRecord, Contribution]:
        arrivals, self.arrivals, self.seconds = self.arrivals, {}, []
        return arrivals

    def count_traffic(self, device: DeviceRecord, *, up: int = 0, down: int = 0) -> None:
        self._up_bytes += up
        self._down_bytes += down
        device.up_bytes += up
        device.down_bytes += down
        if self._itemised is not None:
            self._itemised[device].up += up
            self._itemised[device].down += down

    @contextmanager
    def itemising(self) -> Iterator[dict[DeviceRecord, Traffic]]:
        """Yields each device's traffic within the block."""
        self._itemised = defaultdict(Traffic)
        try:
            yield self._itemised
        finally:
            self._itemised = None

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
        self._run.devices.conclude(device, "failing")

    def _take_update(
        self, device: DeviceRecord, poll: Poll, update: wire.Update, seconds: float
    ) -> bool:
        run, payload, loss = self._run, update.payload, update.loss
        self.count_traffic(device, up=len(payload))
        if len(payload) > poll.limit:
            self.blame(device, f"its update is {len(payload)} B, over {poll.limit} B")
            return False
        if not math.isfinite(loss):
            self.blame(device, "its loss is not finite")
            return False
        must_declare = run.settings.protects_examples
        if must_declare and not privacy.note_declaration(run.devices, device, update):
            self.blame(device, "its update does not say what privacy it has spent")
            return False
        metrics = dict(update.metrics) if poll.inspected else None
        scale = clues.read_data_scale(update.data_scale)
        start = clues.read_start_loss(update.start_loss, loss)
        sent = Contribution(poll.round + 1, payload, update.examples, loss, start, scale, metrics)
        self.arrivals[device] = sent
        insort(self.seconds, seconds)
        device.seconds, device.examples, norm = seconds, int(sent.examples), update.residual_norm
        device.residual_norm = norm if math.isfinite(norm) else 0
        run.devices.conclude(device, "")
        return True

    def _refuse(self, device: DeviceRecord, failure: wire.Failure) -> None:
        self.blame(device, f"its update was refused: {failure.text}")
        del self.arrivals[device]
        if self.current:
            self.current.answers[device] = wire.Reply(failure=failure)
