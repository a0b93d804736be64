"""metrics.jsonl: each round once. The journal backs the lines that may not be on disk yet."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flare_common.errors import TransientError
from flare_server.storage.journal import Record

NAME = "metrics.jsonl"


class MetricsFile:
    def __init__(self, run: Path, safe_through: int, records: Iterable[Record]) -> None:
        """Keep the lines up to round `safe_through`, and put `records` after them."""
        self._path = run / NAME
        with self._explained():
            self._file = self._path.open("ab", buffering=0)
            with self._path.open("rb") as lines:
                self._file.truncate(_length_through(safe_through, lines))
        self.append(*records)

    def append(self, *records: Record) -> None:
        text = "".join(json.dumps(record) + "\n" for record in records).encode()
        with self._explained():
            while text:
                text = text[self._file.write(text) :]

    def flush(self) -> None:
        with self._explained():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TransientError(f"Cannot write {self._path}: {error.strerror}.") from error


def _length_through(round: int, lines: Iterable[bytes]) -> int:
    length = 0
    for line in lines:
        number = line.removeprefix(b'{"round": ').partition(b",")[0]
        if not (line.endswith(b"\n") and number.isdigit() and int(number) <= round):
            break
        length += len(line)
    return length
