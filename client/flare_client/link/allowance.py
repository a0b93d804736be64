"""The owner's cap on traffic: so many carrier bytes in any 30 days."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

from flare_common.errors import FlareError
from flare_common.storage.files import replacing

FORMAT = 1
FILE = "traffic.json"
SMALLEST = 50_000
DAY = 86_400
WINDOW_DAYS = 30
DIAL_BYTES = 300
"""TCP's opening and closing packets, or its repeated attempts to open."""

_HEADER_BYTES = 52  # IPv4, and TCP with timestamps.
_SEGMENT_BYTES = 1_348
_LONGEST_DOWNTIME = 90 * DAY
_SAVE_SECONDS = 6 * 3600


def carrier_bytes(size: int) -> int:
    """What a read or write costs with its packets' headers and their acknowledgements."""
    segments = math.ceil(size / _SEGMENT_BYTES)
    return size + _HEADER_BYTES * (segments + math.ceil(segments / 2))


class Allowance:
    """Counts a device's traffic against its cap, across restarts.

    Days are counted by running time, plus downtime where the wall clock gives a likely one.
    The file is always ahead of what has been spent, so a power cut cannot give bytes back.
    """

    def __init__(
        self,
        state: Path,
        limit: int,
        *,
        uptime: Callable[[], float] = time.monotonic,
        wall: Callable[[], float] = time.time,
    ) -> None:
        if limit < SMALLEST:
            raise FlareError(f"An allowance of {limit:,} B is too small. Give at least 50kB.")
        self.limit = limit
        self.window = max(limit // 128, 1024)
        """How far ahead the server may send."""
        self._path = state / FILE
        self._uptime, self._wall = uptime, wall
        self._days: dict[int, int] = {}
        self._origin = uptime()
        self._prepaid = 0
        self._load()
        self._saved_at = self._age()

    @property
    def spent(self) -> int:
        first = self._today() - WINDOW_DAYS
        return sum(size for day, size in self._days.items() if day >= first)

    @property
    def exhausted(self) -> bool:
        """True a little early, since what is on its way will be billed too."""
        return self.spent + 2 * self.window + 4096 >= self.limit

    def days_to_wait(self) -> int:
        today = self._today()
        oldest = min((day for day in self._days if day >= today - WINDOW_DAYS), default=today)
        return oldest + WINDOW_DAYS + 1 - today

    def spend(self, size: int) -> None:
        today = self._today()
        self._days[today] = self._days.get(today, 0) + size
        self._prepaid -= size
        if self._prepaid < 0:
            self.save(prepay=self.limit // 256)
        self.tick()

    def tick(self) -> None:
        """Record the passing of time, for a device whose clock will not tell after a restart."""
        if self._age() - self._saved_at > _SAVE_SECONDS:
            self.save(self._prepaid)

    def save(self, prepay: int = 0) -> None:
        today = self._today()
        self._days = {day: size for day, size in self._days.items() if day >= today - WINDOW_DAYS}
        days = {**self._days, today: self._days.get(today, 0) + prepay}
        self._prepaid, self._saved_at = prepay, self._age()
        record = {"format": FORMAT, "age": self._saved_at, "wall": self._wall(), "days": days}
        with replacing(self._path) as draft:
            draft.write_text(json.dumps(record))

    def _age(self) -> float:
        return self._uptime() - self._origin

    def _today(self) -> int:
        return int(self._age() // DAY)

    def _load(self) -> None:
        try:
            record = json.loads(self._path.read_bytes())
            if record["format"] != FORMAT:
                raise ValueError(f"it has format {record['format']}, not {FORMAT}")
            self._days = {int(day): int(size) for day, size in record["days"].items() if size}
            downtime = self._wall() - record["wall"]
            self._origin -= record["age"] + (downtime if 0 < downtime < _LONGEST_DOWNTIME else 0)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise FlareError(
                f"Cannot read the traffic count {self._path} ({error}). "
                "Delete it to count again from zero."
            ) from error
