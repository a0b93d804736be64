"""The fleet in figures. A very large one is counted inside SQLite, and listed only in part."""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from flare_server.status.devices import (
    SOUND_STATES,
    TROUBLES,
    Circumstances,
    DeviceStatus,
    assess,
    typical_seconds,
)
from flare_server.storage.journal import Journal, reading_journal

MOST_LISTED, LISTED_OF_MORE = 10_000, 1_000
_MOST_THREADS = 4
_STATES = (*TROUBLES, *SOUND_STATES, "connected at the end")
_LETTERS = {state.replace(" ", "_"): chr(ord("a") + n) for n, state in enumerate(_STATES)}
# `devices._state`, as one letter for each device. A test holds the two equal.
_COUNT = """SELECT group_concat(CASE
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
    ELSE iif(activity = 'ready', :ready, :training) END, ''),
    total(errors), total(other_task AND outcome != 'revoked')
    FROM devices WHERE id BETWEEN :first AND :last"""


@dataclass(frozen=True)
class Census:
    """The counts are of the whole fleet."""

    listed: list[DeviceStatus]
    states: dict[str, int]
    errors: int
    other_tasks: int
    most_plan_bytes: int


class Headcount:
    """Reads an open journal's devices. With `whole` it lists them all, however many."""

    def __init__(self, journal: Journal, path: Path, whole: bool = False) -> None:
        self._journal, self._path = journal, path
        self._size = journal.query("SELECT max(id) FROM devices")[0][0] or 0
        self._whole = whole or self._size <= MOST_LISTED or journal.lacks_columns

    @cached_property
    def last_contact(self) -> float:
        return self._journal.query("SELECT max(last_contact) FROM devices")[0][0] or 0.0

    def take(self, run: Circumstances) -> Census:
        if not self._whole:
            return self._count(run)
        rows = assess(self._journal.devices(), run)
        return Census(
            rows,
            dict(Counter(row["state"] for row in rows)),
            sum(row["errors"] for row in rows),
            sum(row["other_task"] for row in rows),
            max((row["plan_bytes"] or 0 for row in rows), default=0),
        )

    def _count(self, run: Circumstances) -> Census:
        journal, size = self._journal, self._size
        some = journal.devices(range(1, size + 1, max(1, size // LISTED_OF_MORE)))
        typical = typical_seconds(some)
        limits = run.limits(typical)._asdict() | vars(run) | _LETTERS
        step = -(-size // min(os.cpu_count() or 1, _MOST_THREADS))
        with ThreadPoolExecutor(_MOST_THREADS) as pool:
            shares = [{"first": n + 1, "last": n + step} for n in range(0, size, step)]
            parts = [*pool.map(partial(self._count_share, limits), shares)]
        letters = "".join(part[0] or "" for part in parts)
        errors, other_tasks = (int(sum(part[n] for part in parts)) for n in (1, 2))
        counts = dict(zip(_STATES, map(letters.count, _LETTERS.values()), strict=True))
        listed = {*islice(_gravest_first(letters), LISTED_OF_MORE)}
        if other_tasks:
            listed.update(self._some("other_task AND outcome != 'revoked'"))
        if run.plan:
            listed.update(self._some("plan_bytes ORDER BY plan_bytes DESC"))
        rows = assess(journal.devices(listed), run, typical)
        states = {state: count for state, count in counts.items() if count}
        most = max((row["plan_bytes"] or 0 for row in rows), default=0)
        return Census(rows, states, errors, other_tasks, most)

    def _count_share(self, limits: dict[str, Any], share: dict[str, int]) -> Any:
        with reading_journal(self._path) as journal:
            return journal.query(_COUNT, limits | share)[0]

    def _some(self, which: str) -> list[int]:
        query = f"SELECT id FROM devices WHERE {which} LIMIT {LISTED_OF_MORE // 10}"
        return [id for (id,) in self._journal.query(query)]


def _gravest_first(letters: str) -> Iterator[int]:
    """The devices' numbers, which count from 1 with no gaps."""
    for letter in _LETTERS.values():
        place = 0
        while place := letters.find(letter, place) + 1:
            yield place
