"""The fleet in figures. A very large one is counted inside SQLite, and listed only in part."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any

from flare_server.status.devices import STATE, STATES, Circumstances, DeviceStatus, table_of
from flare_server.storage.journal import Journal, device_in, reading_journal

MOST_LISTED, LISTED_OF_MORE = 10_000, 1_000
_MOST_THREADS = 4
_BY_LETTER = {chr(ord("a") + n): state for n, state in enumerate(STATES)}
_LETTERS = {state.replace(" ", "_"): letter for letter, state in _BY_LETTER.items()}
_OTHER_TASK = "other_task AND outcome != 'revoked'"
_COUNT = f"""SELECT group_concat({STATE}, ''), total(errors), total({_OTHER_TASK})
    FROM roster WHERE id BETWEEN :first AND :last"""


@dataclass(frozen=True)
class Census:
    """The counts are of the whole fleet."""

    listed: list[DeviceStatus]
    states: dict[str, int]
    errors: int
    other_tasks: int

    @property
    def most_plan_bytes(self) -> int:
        return max((row["plan_bytes"] or 0 for row in self.listed), default=0)


class Headcount:
    """Reads an open journal's devices. With `whole` it lists them all, however many."""

    def __init__(self, journal: Journal, path: Path, whole: bool = False) -> None:
        self._journal, self._path = journal, path
        self._size = journal.query("SELECT max(id) FROM devices")[0][0] or 0
        self._whole = whole or self._size <= MOST_LISTED

    @cached_property
    def last_contact(self) -> float:
        return self._journal.query("SELECT max(last_contact) FROM devices")[0][0] or 0.0

    def take(self, run: Circumstances) -> Census:
        limits = run.limits(self._typical_seconds())._asdict() | vars(run) | _LETTERS
        if not self._whole:
            return self._count(run, limits)
        rows = self._list(run, limits, "TRUE")
        states = dict(Counter(row["state"] for row in rows))
        errors = sum(row["errors"] for row in rows)
        return Census(rows, states, errors, sum(row["other_task"] for row in rows))

    def _typical_seconds(self) -> float:
        some = range(1, self._size + 1, max(1, self._size // LISTED_OF_MORE))
        which = "TRUE" if self._whole else _among(some)
        times = self._journal.query(f"SELECT seconds FROM roster WHERE updates AND {which}")
        return float(median_low([seconds for (seconds,) in times] or [math.inf]))

    def _list(self, run: Circumstances, limits: dict[str, Any], which: str) -> list[DeviceStatus]:
        rows = self._journal.query(f"SELECT {STATE}, * FROM roster WHERE {which}", limits)
        with self._journal.explaining():
            return table_of([(device_in(row), _BY_LETTER[letter]) for letter, *row in rows], run)

    def _count(self, run: Circumstances, limits: dict[str, Any]) -> Census:
        size = self._size
        step = -(-size // min(os.cpu_count() or 1, _MOST_THREADS))
        with ThreadPoolExecutor(_MOST_THREADS) as pool:
            shares = [{"first": n + 1, "last": n + step} for n in range(0, size, step)]
            parts = [*pool.map(partial(self._count_share, limits), shares)]
        letters = "".join(part[0] or "" for part in parts)
        errors, other_tasks = (int(sum(part[n] for part in parts)) for n in (1, 2))
        states = {state: n for letter, state in _BY_LETTER.items() if (n := letters.count(letter))}
        listed = {*islice(_gravest_first(letters), LISTED_OF_MORE)}
        if other_tasks:
            listed.update(self._some(_OTHER_TASK))
        if run.plan:
            listed.update(self._some("plan_bytes ORDER BY plan_bytes DESC"))
        return Census(self._list(run, limits, _among(listed)), states, errors, other_tasks)

    def _count_share(self, limits: dict[str, Any], share: dict[str, int]) -> Any:
        with reading_journal(self._path) as journal:
            return journal.query(_COUNT, limits | share)[0]

    def _some(self, which: str) -> list[int]:
        query = f"SELECT id FROM roster WHERE {which} LIMIT {LISTED_OF_MORE // 10}"
        return [id for (id,) in self._journal.query(query)]


def _among(ids: Iterable[int]) -> str:
    return f"id IN ({', '.join(map(str, ids))})"


def _gravest_first(letters: str) -> Iterator[int]:
    """The devices' numbers, which count from 1 with no gaps."""
    for letter in _BY_LETTER:
        place = 0
        while place := letters.find(letter, place) + 1:
            yield place
