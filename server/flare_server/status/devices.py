"""Who is in trouble?"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from flare_server.aggregation.standing import EXPLANATIONS
from flare_server.storage.roster import DeviceRecord

TROUBLES = ("failing", "suspect", "offline", "silent", "unfinished", "late", "slow")
"""The gravest first."""
SOUND_STATES = ("catching up", "ready", "training", "resting", "sitting out", "finished", "revoked")
STATES = (*TROUBLES, *SOUND_STATES, "connected at the end")
STATE = """CASE
    -- One that failed in every round still takes the final model.
    WHEN outcome = 'finished' AND errors AND NOT updates OR outcome = 'failing' THEN :failing
    WHEN outcome = 'revoked' THEN :revoked
    WHEN suspicion != '' OR odd_buffers THEN :suspect
    WHEN outcome = 'finished' THEN iif(late, :late, :finished)
    WHEN :complete THEN :unfinished
    WHEN activity = 'offline' THEN iif(:now - last_contact <= :due_back, :resting, :offline)
    WHEN activity = 'training' AND :round - counted >= :may_miss
        AND :now - last_contact > :silent_after THEN :silent
    WHEN outcome != '' THEN :sitting_out
    WHEN activity = 'catching up' THEN :catching_up
    WHEN late THEN :late
    WHEN seconds > :slow_after THEN :slow
    WHEN NOT :live THEN :connected_at_the_end
    ELSE iif(activity = 'ready', :ready, :training) END"""
"""A device's state, from `Circumstances` and `Limits`. It is SQL so that a million are quick."""
NUMBER = re.compile(r"\d+")
SLOW_FACTOR, SLOW_MARGIN = 3.0, 1.0
SHORTEST_SILENCE = 60.0
MISSED_ROUNDS = 2
MISSED_DRAWS = 12
"""Bad luck alone keeps one device in 160,000 out of a sample for this many turns."""
DISCOUNTED = "Its updates count for less."
LATE = "It misses the deadline round after round. Allow it more time with --set deadline=…"
HELD_BACK = "It sits out some rounds, to stay within the plan."
PLAN_USED = "It has used up the plan, and pauses until bytes come back."
USED_UP = 0.94
OTHER_TASK = "Its task file differs from the server's."


class DeviceStatus(TypedDict):
    """A row of the table of devices."""

    id: int
    name: str
    state: str
    trouble: bool
    last_contact: float
    seconds: float
    updates: int
    up_bytes: int
    down_bytes: int
    plan_bytes: int | None
    plan_share: float | None
    loss: float | None
    residual_norm: float
    epsilon: float | None
    suspicion: str
    named_in: int | None
    discounted: bool
    other_task: bool
    remark: str
    errors: int
    note: str


class Limits(NamedTuple):
    """Past these a device is in trouble. `may_miss` is in rounds, and the others in seconds."""

    may_miss: float
    due_back: float
    silent_after: float
    slow_after: float


@dataclass(frozen=True)
class Circumstances:
    """What a device's record is judged against."""

    round: int
    now: float
    """For a run that has ended, when it did."""
    complete: bool = False
    every: float = 0
    sample: float = 1
    live: bool = True
    plan: int | None = None
    estimated_use: int | None = None
    """Of the plan, by a simulated device, which counts nothing itself."""

    def limits(self, typical: float) -> Limits:
        """Given how long the typical device takes."""
        slow = SLOW_FACTOR * typical + SLOW_MARGIN
        return Limits(
            may_miss=MISSED_ROUNDS if self.sample == 1 else MISSED_DRAWS / self.sample,
            due_back=1.5 * self.every + SLOW_MARGIN if self.every else -math.inf,
            silent_after=max(SHORTEST_SILENCE, slow, 2 * self.every),
            # Time between paced rounds is free, so a device that uses some of it holds nobody up.
            slow_after=max(slow, self.every / 2),
        )


def table_of(devices: Iterable[tuple[DeviceRecord, str]], run: Circumstances) -> list[DeviceStatus]:
    """Given each with its state. Those in trouble come first, then the rest by name."""
    rows = []
    for device, state in devices:
        suspicion = "" if state == "revoked" else device.suspicion or "buffers" * device.odd_buffers
        named_in = device.named_in if suspicion and device.suspicion else None
        discounted = bool(suspicion and device.discounted)
        other_task = state != "revoked" and bool(device.other_task)
        used = (run.estimated_use or device.plan_bytes) if run.plan else None
        share = round(used / run.plan, 4) if used and run.plan else None
        remarks = {
            EXPLANATIONS.get(suspicion, ""): suspicion,
            f"Named in round {device.named_in:,}.": named_in,
            DISCOUNTED: discounted,
            LATE: state == "late",
            OTHER_TASK: other_task,
            HELD_BACK: run.plan and device.held_until > run.now,
            PLAN_USED: state == "offline" and (share or 0) >= USED_UP,
        }
        rows.append(
            DeviceStatus(
                id=device.id,
                name=device.name,
                state=state,
                trouble=state in TROUBLES,
                last_contact=round(device.last_contact, 1),
                seconds=round(device.seconds, 4),
                updates=device.updates,
                up_bytes=device.up_bytes,
                down_bytes=device.down_bytes,
                plan_bytes=used,
                plan_share=share,
                loss=None if device.loss is None else float(f"{device.loss:.4g}"),
                residual_norm=float(f"{device.residual_norm:.4g}"),
                epsilon=device.epsilon if device.draws else None,
                suspicion=suspicion,
                named_in=named_in,
                discounted=discounted,
                other_task=other_task,
                remark=" ".join(text for text, holds in remarks.items() if holds),
                errors=device.errors,
                note=device.note,
            )
        )
    rank = {trouble: place for place, trouble in enumerate(TROUBLES)}
    return sorted(rows, key=lambda row: (rank.get(row["state"], len(rank)), _padded(row["name"])))


def _padded(name: str) -> str:
    """So that device-9 sorts before device-10."""
    return NUMBER.sub(lambda digits: digits[0].zfill(10), name)
