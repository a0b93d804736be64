"""Long work shows progress: a bar on a terminal, and a plain line now and then in a log."""

import atexit
import logging
import math
import sys
import time
from collections.abc import Callable
from typing import ClassVar

from flare_common.errors import printable

LINE_EVERY = 5.0


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    for unit, size, limit in (("s", 1, 90), ("min", 60, 90), ("h", 3600, 48)):
        if (count := seconds / size) < limit:
            return f"{count:.2g} {unit}"
    days = seconds / 86400
    return f"{days:.2g} days" if days < 10 else f"{days:,.0f} days"


class Meter:
    """One piece of work. It is silent if `log` is."""

    def __init__(self, log: logging.Logger, clock: Callable[[], float] = time.monotonic) -> None:
        self._log = log
        self._clock = clock
        self._next_line = -math.inf
        self._start: tuple[float, float] | None = None

    def show(
        self, title: str, detail: str, done: float, total: float | None, *, keep: bool = False
    ) -> None:
        """With `keep`, and at the end of the work, the line is logged whatever else is shown."""
        if not self._log.isEnabledFor(logging.INFO):
            return
        now, finished = self._clock(), total is not None and done >= total
        # Measured from the first sight of the work, which may have been resumed.
        began, done_then = self._start = self._start or (now, done)
        left = ""
        if total is not None and done_then < done < total and now - began >= 1:
            left = f"{format_duration((total - done) * (now - began) / (done - done_then))} left"
        on_bar = not finished and _Bar.draw(self, title, printable(detail), left, done, total)
        if finished:
            self.close()
        if keep or finished or (not on_bar and now >= self._next_line):
            self._log.info("%s: %s%s", title, printable(detail, 2000), left and f"; {left}")
            self._next_line = -math.inf if finished else now + LINE_EVERY

    def close(self) -> None:
        """Take the bar away. The meter can then be used for new work."""
        self._start = None
        if _Bar.current and _Bar.current.owner is self:
            _Bar.remove()


class _Bar:
    """The terminal's last line, which belongs to the meter that spoke last."""

    current: ClassVar["_Bar | None"] = None

    def __init__(self, owner: Meter, total: float | None) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        self.owner = owner
        rest = Column(ratio=1, no_wrap=True, overflow="ellipsis")
        self.display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[text]}", markup=False, table_column=rest),
            console=Console(stderr=True, soft_wrap=True),
            refresh_per_second=2,
            transient=True,
            expand=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self.task = self.display.add_task("", total=total, text="")

    @classmethod
    def draw(
        cls, owner: Meter, title: str, detail: str, left: str, done: float, total: float | None
    ) -> bool:
        """Returns whether there is a terminal to draw on."""
        if cls.current is None or cls.current.owner is not owner:
            cls.remove()
            if (
                not sys.stderr.isatty()
                or not (bar := cls(owner, total)).display.console.is_interactive
            ):
                return False
            cls.current = bar
        bar = cls.current
        text = f"{left}; {detail}" if left else detail
        bar.display.update(bar.task, description=title, text=text, completed=done, total=total)
        if not bar.display.live.is_started:
            bar.display.start()
            bar.display.console.show_cursor()  # A killed process could not bring it back.
        return True

    @classmethod
    def remove(cls) -> None:
        if cls.current:
            cls.current.display.stop()
            cls.current = None


class LogHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to whatever sys.stderr is now, which puts lines above a bar and not through it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


atexit.register(_Bar.remove)
