"""The devices that a run has met."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from flare_server.aggregation.standing import Standing

Activity = Literal["offline", "catching up", "ready", "training"]
Outcome = Literal["", "sitting out", "failing", "finished", "revoked"]
RECENT_ROUNDS = 30


class Draws(dict[int, int]):
    """How many noisy sums a device has drawn, by mechanism."""

    def __conform__(self, protocol: object) -> str:
        """What SQLite stores."""
        return json.dumps(self)


@dataclass(slots=True, eq=False)
class DeviceRecord(Standing):
    """A row of the journal. An older journal's rows get the defaults of the fields added since."""

    id: int
    identity: str
    name: str = ""
    activity: Activity = "offline"
    """What its session is doing."""
    outcome: Outcome = ""
    """What came of its last job, unless that was an ordinary answer."""
    updates: int = 0
    finished: int = 0
    """The last round of a complete run that it is known to hold."""
    last_contact: float = 0.0
    seconds: float = 0.0
    """From asking for its last update to receiving it."""
    late: bool = False
    """It misses the deadline round after round."""
    other_task: bool = False
    """Its task file is not the server's."""
    odd_buffers: bool = False
    """The last that it measured were left out."""
    up_bytes: int = 0
    down_bytes: int = 0
    plan_bytes: int | None = None
    """Under a plan, what it has counted in 30 days. The next two are from the same report."""
    daily_bytes: int | None = None
    overhead: int | None = None
    held_until: float = 0.0
    """It sits out until then, to stay within the plan."""
    examples: int = 0
    residual_norm: float = 0.0
    epsilon: float = 0.0
    draws: Draws | None = None
    """What it has declared of its privacy ledger."""
    errors: int = 0
    note: str = ""
    """Its last error, or why it last sat out."""


class Roster(dict[str, DeviceRecord]):
    """The records by identity. Whoever changes one adds it to `unsaved`."""

    def __init__(self, stored: Iterable[DeviceRecord], round: int) -> None:
        super().__init__((device.identity, device) for device in stored)
        self.unsaved = set(self.values())
        self.ever_counted = sum(device.updates > 0 for device in self.values())
        self.most_epsilon = max((device.epsilon for device in self.values()), default=0.0)
        self._recent = {device for device in self.values() if device.counted}
        for device in self.values():
            device.activity = "offline"
            if device.outcome != "revoked":
                device.outcome = "finished" if device.finished == round > 0 else ""

    def __missing__(self, identity: str) -> DeviceRecord:
        return self.setdefault(identity, DeviceRecord(len(self) + 1, identity))

    def conclude(self, device: DeviceRecord, outcome: Outcome) -> None:
        device.outcome = outcome
        self.unsaved.add(device)

    def count(self, devices: Collection[DeviceRecord], trained_for: Iterable[int]) -> None:
        """Each has had an update counted."""
        for device, round in zip(devices, trained_for, strict=True):
            self.ever_counted += not device.updates
            device.counted, device.updates = round, device.updates + 1
        self._recent.update(devices)
        self.unsaved.update(devices)

    def recent(self, round: int) -> set[DeviceRecord]:
        """Those that have counted in the rounds just before this one."""
        self._recent = {d for d in self._recent if d.counted > round - RECENT_ROUNDS}
        return self._recent
