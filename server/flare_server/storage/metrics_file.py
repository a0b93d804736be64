"""metrics.jsonl: each round once. The journal backs the lines that may not be on disk yet."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from flare_common.errors import TransientError
from flare_common.storage.files import replacing

Record = dict[str, Any]
"""One round's line."""


class MetricsFile:
    """The one reader and writer of a run's metrics.jsonl."""

    def __init__(self, run: Path) -> None:
        self.path = run / "metrics.jsonl"

    def lines(self, offset: int = 0) -> Iterator[tuple[bytes, Record | None]]:
        """Each whole line from `offset` on, and its record unless it is damaged."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if line.endswith(b"\n"):  # Or it is being written, or a crash cut it short.
                    yield line, _record_in(line)

    def records(self) -> list[Record]:
        return [record for _, record in self.lines() if record]

    def rewrite(self, safe_through: int, records: Iterable[Record]) -> None:
        """Keep the lines up to round `safe_through`, and put `records` after them."""
        with self._opened() as file:
            length = kept = 0
            for line, record in self.lines() if safe_through else ():
                length += len(line)
                if record and record["round"] <= safe_through:
                    kept = length
                    if record["round"] == safe_through:
                        break
            file.truncate(kept)
        self.append(*records)

    def append(self, *records: Record) -> None:
        with self._opened() as file:
            file.write(b"".join(map(_line, records)))

    def amend(self, record: Record) -> None:
        """Put `record` in the place of its round's line."""
        with replacing(self.path) as draft, draft.open("wb") as file:
            for line, old in self.lines():
                file.write(_line(record) if old and old["round"] == record["round"] else line)

    def flush(self) -> None:
        with self._opened() as file:
            os.fsync(file.fileno())

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("ab") as file:
                yield file
        except OSError as error:
            raise TransientError(f"Cannot write {self.path}: {error.strerror}.") from error


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _record_in(line: bytes) -> Record | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        record: Record = json.loads(line.decode())
        return record if type(record["round"]) is int else None
    return None
