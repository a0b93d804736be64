"""Whether a process is working on a run. The journal cannot tell: a killed server writes nothing.

The server holds a lock, which the system drops however the process ends. It is SQLite's lock on an
empty file, because that is alike on every system, and testing it takes no right to write.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from flare_common.errors import TransientError
from flare_server.storage.journal import journal_path


@contextmanager
def marked_live(run: Path) -> Iterator[None]:
    with suppress(OSError):  # On a new file, no reader that has hung can be in the way.
        _marker(run).unlink()
    with ExitStack() as held:
        try:
            marker = held.enter_context(closing(sqlite3.connect(_marker(run))))
            marker.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            raise TransientError(f"Cannot write {_marker(run)}: {error}.") from error
        yield


def is_live(run: Path) -> bool:
    address = f"{_marker(run).absolute().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(address, timeout=0, uri=True)) as marker:
            marker.execute("PRAGMA schema_version")
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False


def _marker(run: Path) -> Path:
    return journal_path(run).with_name("live")
