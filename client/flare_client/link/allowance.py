"""A cap on traffic, the owner's or the run's plan: so many carrier bytes in any 30 days."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

from flare_common.errors import FlareError
from flare_common.protocol.carrier import DAY, JOIN, MONTH_DAYS, SMALLEST_LIMIT, daily_bytes
from flare_common.storage.files import replacing

FORMAT = 2
FILE = "traffic.json"
DIAL_PACKETS = 6
"""TCP's opening and closing ones, or its repeated attempts to open."""

_LONGEST_DOWNTIME = 90 * DAY
_SAVE_SECONDS = 6 * 3600
_RESERVE = 0.025
"""Of a plan, kept for asking the server whether it has changed."""
_WORTH_RESUMING = 300_000
"""With less room, the next block of a download would be cut short and wasted."""


class Allowance:
    """Counts a device's traffic against its cap, across restarts. With no cap it counts nothing.

    Days are counted by running time, plus downtime where the wall clock gives a likely one.
    The file is always ahead of what has been spent, so a power cut cannot give bytes back.
    """

    def __init__(
        self,
        state: Path,
        own_limit: int | None,
        *,
        uptime: Callable[[], float] = time.monotonic,
        wall: Callable[[], float] = time.time,
    ) -> None:
        if own_limit is not None and own_limit < SMALLEST_LIMIT:
            raise FlareError(f"An allowance of {own_limit:,} B is too small. Give at least 50kB.")
        self._own_limit = own_limit
        self.plan = 0
        """That of the last run that greeted this device."""
        self.total = 0
        """Counted by this process."""
        self._path = state / FILE
        self._uptime, self._wall = uptime, wall
        self._days: dict[int, int] = {}
        self._origin = uptime()
        self._prepaid = 0
        self._load()
        self._saved_at = self._age()

    @property
    def limit(self) -> int:
        return min(filter(None, (self._own_limit, self.plan)), default=0)

    @property
    def window(self) -> int:
        """How far ahead the server may send."""
        return max(self.limit // 128, 1024)

    @property
    def spent(self) -> int:
        return self._spent_since(self._today() - MONTH_DAYS)

    @property
    def room(self) -> float:
        """A little less than is left, since what is on its way will be billed too."""
        return self.limit - self.spent - 2 * self.window - 4096 if self.limit else math.inf

    @property
    def reserve(self) -> float:
        """What of the room is not for taking part."""
        return _RESERVE * self.plan if self.plan == self.limit else 0

    @property
    def exhausted(self) -> bool:
        return self.room <= self.reserve

    @property
    def worth_resuming(self) -> bool:
        return self.room > self.reserve + min(self.plan / 2, self.limit / 2, _WORTH_RESUMING)

    @property
    def seconds_between_checks(self) -> float:
        """While the plan is used up, the reserve pays for one greeting in so long."""
        if not self.reserve or (self._own_limit or math.inf) < self.spent + 4 * JOIN:
            return math.inf
        if self.spent > self.plan:  # It was lowered, perhaps by a slip, and is past keeping.
            return DAY
        return DAY * max(1, MONTH_DAYS * JOIN / self.reserve)

    @property
    def daily(self) -> float:
        """The steady use that keeps within the cap every 30 days that have begun."""
        today, age = self._today(), self._age() / DAY
        starts = range(today - MONTH_DAYS, today + 1)
        rates = (daily_bytes(self.limit, self._spent_since(day), age - day) for day in starts)
        return min(daily_bytes(self.limit), *rates)

    def days_to_wait(self) -> int:
        today = self._today()
        oldest = min((day for day in self._days if day >= today - MONTH_DAYS), default=today)
        return oldest + MONTH_DAYS + 1 - today

    def follow(self, plan: int, spent_so_far: int) -> None:
        """Take up a run's plan. A count that begins now includes the present connection."""
        if plan != self.plan:
            counted, self.plan = bool(self.limit), plan
            self.spend(0 if counted else spent_so_far)
            self._write(self._prepaid)

    def spend(self, size: int) -> None:
        if not self.limit:
            return
        today = self._today()
        self._days[today] = self._days.get(today, 0) + size
        self.total += size
        self._prepaid -= size
        if self._prepaid < 0:
            self.save(prepay=self.limit // 256)
        self.tick()

    def tick(self) -> None:
        """Record the passing of time, for a device whose clock will not tell after a restart."""
        if self._age() - self._saved_at > _SAVE_SECONDS:
            self.save(self._prepaid)

    def save(self, prepay: int = 0) -> None:
        if self.limit:
            self._write(prepay)

    def _write(self, prepay: int) -> None:
        today = self._today()
        self._days = {day: size for day, size in self._days.items() if day >= today - MONTH_DAYS}
        days = {**self._days, today: self._days.get(today, 0) + prepay}
        self._prepaid, self._saved_at = prepay, self._age()
        record = {"format": FORMAT, "age": self._saved_at, "wall": self._wall(), "days": days}
        with replacing(self._path) as draft:
            draft.write_text(json.dumps(record | {"plan": self.plan}))

    def _spent_since(self, first: int) -> int:
        return sum(size for day, size in self._days.items() if day >= first)

    def _age(self) -> float:
        return self._uptime() - self._origin

    def _today(self) -> int:
        return int(self._age() // DAY)

    def _load(self) -> None:
        try:
            record = json.loads(self._path.read_bytes())
            if record["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {record['format']}, not {FORMAT}")
            self._days = {int(day): int(size) for day, size in record["days"].items() if size}
            self.plan = int(record.get("plan", 0))
            downtime = self._wall() - record["wall"]
            self._origin -= record["age"] + (downtime if 0 < downtime < _LONGEST_DOWNTIME else 0)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise FlareError(
                f"Cannot read the traffic count {self._path} ({error}). "
                "Delete it to count again from zero."
            ) from error
