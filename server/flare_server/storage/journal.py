"""The run's record in SQLite. Committing a round here is what makes it have happened."""

import json
import os
import secrets
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, fields
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, get_args

from google.protobuf.message import DecodeError
from pydantic import TypeAdapter

from flare_common.errors import FlareError, TransientError, printable
from flare_common.settings import Settings
from flare_common.storage.files import set_aside
from flare_server.storage.facts import Facts
from flare_server.storage.metrics_file import Record
from flare_server.storage.roster import Activity, DeviceRecord, Draws

FORMAT = 2
DELTA_OVERHEAD = 3
"""What a delta costs on the wire beyond its payload, so that even empty ones add up."""


class CountedUpdate(NamedTuple):
    """An update as it was aggregated."""

    device: int
    trained_for: int
    weight: float
    scale: float
    payload: bytes


class Round(NamedTuple):
    """A round's delta, the digest of the model after it, and how many devices had ever counted."""

    round: int
    delta: bytes
    digest: str
    fleet: int


DEVICE_COLUMNS = [column.name for column in fields(DeviceRecord)]
_USUAL_COLUMNS = (
    *("id", "identity", "name", "activity", "outcome", "counted", "updates", "loss", "evidence"),
    *("last_contact", "seconds", "up_bytes", "down_bytes", "examples", "residual_norm"),
)
"""Most devices have the defaults in all the others. Leaving those NULL halves a row's cost."""
_unusual_of = attrgetter(*(name for name in DEVICE_COLUMNS if name not in _USUAL_COLUMNS))
_NOTHING_UNUSUAL = _unusual_of(DeviceRecord(0, ""))
FACTS = [fact.name for fact in fields(Facts)]
_FACTS_TYPE = TypeAdapter(Facts)
SCHEMA = f"""
BEGIN;
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE devices ({", ".join(DEVICE_COLUMNS)}, PRIMARY KEY (id)) WITHOUT ROWID;
CREATE TABLE rounds (round INTEGER PRIMARY KEY, bytes_so_far INTEGER, digest TEXT, fleet INTEGER,
                     delta BLOB);
CREATE TABLE records (round INTEGER PRIMARY KEY, record TEXT);
CREATE TABLE updates (round INTEGER, device INTEGER, trained_for INTEGER, weight REAL, scale REAL,
                      payload BLOB, PRIMARY KEY (round, device));
INSERT INTO rounds VALUES (0, 0, '', 0, x'');
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def journal_path(run: Path) -> Path:
    return run / "state" / "journal.sqlite"


def device_in(row: Sequence[Any]) -> DeviceRecord:
    """From a row of the view `roster`, in which NULL stands for the default."""
    values = {k: v for k, v in zip(DEVICE_COLUMNS, row, strict=True) if v is not None}
    if draws := values.pop("draws", None):
        values["draws"] = Draws({int(key): count for key, count in json.loads(draws).items()})
    return DeviceRecord(**values)


def _connect(path: Path, how: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.resolve().as_uri()}?{how}", uri=True)
    connection.text_factory = bytes.decode  # So that garbled text is not taken for a disk error.
    return connection


def _prepare(path: Path) -> None:
    """Make it private, and set aside a write-ahead log that was left beside a restored backup.

    SQLite would apply such a log to any file. So each server marks the file, and repeats that mark
    in every transaction.
    """
    ahead = Path(f"{path}-wal")
    if not path.exists():  # Closing a descriptor would drop this process's SQLite locks.
        path.touch(0o600)
    for file in path.parent.glob(f"{path.name}*"):
        file.chmod(0o600)
    if not ahead.exists():
        return
    marks = []
    for how in ("immutable=1", "mode=ro"):
        with suppress(sqlite3.DatabaseError), closing(_connect(path, how)) as connection:
            marks += connection.execute("PRAGMA application_id").fetchone()
    if len(set(marks)) == 2:
        set_aside(ahead)
        Path(f"{path}-shm").unlink(missing_ok=True)


class Journal:
    """`facts` is read on opening, and written by `save`."""

    def __init__(self, path: Path, *, read_only: bool = False, durable: bool = True) -> None:
        self._path = path
        self._mark = secrets.randbits(31)
        with self.explaining():
            if not read_only:
                _prepare(path)
            self._db = _connect(path, "mode=ro" if read_only else "mode=rw")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise FlareError(f"{path} was written by a later flare-fl. Upgrade to open it.")
            if not read_only:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
                self._db.execute("PRAGMA journal_mode = WAL")
                if not version:
                    self._db.executescript(SCHEMA)
                self._migrate()
                self._merge_log()
                self._db.execute(f"PRAGMA application_id = {self._mark}")
                self._merge_log()
            self._define_roster()
            self._stored = dict(self.query("SELECT * FROM facts"))
            known = {key: json.loads(text) for key, text in self._stored.items() if key in FACTS}
            self.facts = _FACTS_TYPE.validate_python(known)
            if self.facts.settings:
                self.facts.settings = Settings(**self.facts.settings).model_dump(mode="json")

    def close(self) -> None:
        self._db.close()

    def query(self, text: str, values: Mapping[str, object] | Sequence[object] = ()) -> list[Any]:
        with self.explaining():
            return self._db.execute(text, values).fetchall()

    def devices(self) -> list[DeviceRecord]:
        with self.explaining():
            return [*map(device_in, self._db.execute("SELECT * FROM roster ORDER BY id"))]

    def last_round(self) -> int:
        return int(self.query("SELECT max(round) FROM rounds")[0][0])

    def round(self, number: int) -> Round | None:
        rows = self.query(
            "SELECT round, delta, digest, fleet FROM rounds WHERE round = ?", [number]
        )
        return Round(*rows[0]) if rows else None

    def records(self) -> list[Record]:
        """The lines that metrics.jsonl may not hold safely yet."""
        with self.explaining():
            return [json.loads(text) for (text,) in self.query("SELECT record FROM records")]

    def last_record(self) -> Record:
        rows = self.query("SELECT record FROM records ORDER BY round DESC LIMIT 1")
        with self.explaining():
            return dict(json.loads(rows[0][0])) if rows else {}

    def updates(self, round: int) -> list[CountedUpdate]:
        """In the order in which they were aggregated."""
        rows = self.query("SELECT * FROM updates WHERE round = ? ORDER BY rowid", [round])
        return [CountedUpdate(*row[1:]) for row in rows]

    def updates_of(self, device: int, after: int, limit: int) -> dict[int, bytes] | None:
        """A device's counted updates after a round, unless they are over `limit` bytes."""
        query = """SELECT trained_for, payload FROM updates WHERE device = ?1 AND trained_for > ?2
            AND round IN (SELECT round FROM records WHERE round > ?2)"""
        found = {}
        with self.explaining():
            for trained_for, payload in self._db.execute(query, (device, after)):
                found[trained_for] = payload
                if (limit := limit - len(payload) - DELTA_OVERHEAD) < 0:
                    return None
        return found

    def delta_bytes_after(self, round: int) -> int | None:
        """What the deltas since `round` add up to, or None if they are no longer all here."""
        rows = self.query(
            """SELECT (SELECT bytes_so_far FROM rounds ORDER BY round DESC LIMIT 1) - bytes_so_far
            FROM rounds WHERE round = ?""",
            [round],
        )
        return int(rows[0][0]) if rows else None

    def deltas_after(self, round: int, limit: int) -> list[bytes]:
        """At least one, and as many more as fit `limit` bytes."""
        deltas: list[bytes] = []
        with self.explaining():
            for (delta,) in self._db.execute("SELECT delta FROM rounds WHERE round > ?", (round,)):
                if (limit := limit - len(delta) - DELTA_OVERHEAD) < 0 and deltas:
                    break
                deltas.append(delta)
        return deltas

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the writes inside reach the disk, or none."""
        with self.explaining(), self._db:
            yield
            if self._db.in_transaction:
                self._db.execute(f"PRAGMA application_id = {self._mark}")

    def save(self, devices: Iterable[DeviceRecord] = ()) -> None:
        """Write the facts that have changed, and these devices. It ends an open transaction."""
        facts = {name: json.dumps(getattr(self.facts, name), default=asdict) for name in FACTS}
        usual: list[DeviceRecord] = []
        unusual: list[DeviceRecord] = []
        for device in sorted(devices, key=attrgetter("id")):  # So that a page is read once.
            (usual if _unusual_of(device) == _NOTHING_UNUSUAL else unusual).append(device)
        with self.transaction():
            if changed := facts.items() - self._stored.items():
                self._db.executemany("REPLACE INTO facts VALUES (?, ?)", changed)
            self._put_devices(usual, _USUAL_COLUMNS)
            self._put_devices(unusual, DEVICE_COLUMNS)
        self._stored = facts

    def put_record(self, record: Record) -> None:
        self._db.execute(
            "REPLACE INTO records VALUES (?, ?)", (record["round"], json.dumps(record))
        )

    def put_round(self, round: Round, updates: Iterable[CountedUpdate]) -> None:
        self._db.execute(
            """INSERT INTO rounds SELECT ?1, bytes_so_far + ?5, ?3, ?4, ?2
            FROM rounds WHERE round = ?1 - 1""",
            (*round, len(round.delta) + DELTA_OVERHEAD),
        )
        rows = ((round.round, *update) for update in updates)
        self._db.executemany("INSERT INTO updates VALUES (?, ?, ?, ?, ?, ?)", rows)

    def forget(self, through: int, model_bytes: int) -> None:
        """Drop old rounds, but for deltas that are a cheaper way to catch up than the model."""
        with self.transaction():
            self._db.execute("DELETE FROM updates WHERE round <= ?", (through,))
            self._db.execute("DELETE FROM records WHERE round <= ?", (through,))
            self._db.execute(
                """DELETE FROM rounds WHERE round < min(?, (SELECT round FROM rounds
                WHERE bytes_so_far >= (SELECT bytes_so_far FROM rounds ORDER BY round DESC LIMIT 1)
                - ? LIMIT 1))""",
                (through, model_bytes),
            )
            self.facts.forgotten = through
            self.save()

    def _put_devices(self, devices: Sequence[DeviceRecord], columns: Sequence[str]) -> None:
        if devices:
            places = ", ".join("?" * len(columns))
            statement = f"REPLACE INTO devices ({', '.join(columns)}) VALUES ({places})"
            self._db.executemany(statement, map(attrgetter(*columns), devices))

    def _merge_log(self) -> None:
        if self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise sqlite3.OperationalError("another program is reading it")

    def _migrate(self) -> None:
        if missing := set(DEVICE_COLUMNS) - self._device_columns():
            added = "".join(f"ALTER TABLE devices ADD {column};" for column in sorted(missing))
            self._db.executescript(f"BEGIN; {added} PRAGMA user_version = {FORMAT}; COMMIT;")

    def _define_roster(self) -> None:
        """The devices under today's columns, even in an older journal that is only read."""
        stored = self._device_columns()
        source = {name: name if name in stored else "NULL" for name in DEVICE_COLUMNS}
        if "state" in stored:  # Format 1 had this one column for both.
            busy, failing = f"state IN {get_args(Activity)}", "replace(state, 'failed', 'failing')"
            source["activity"] = f"coalesce({source['activity']}, iif({busy}, state, 'offline'))"
            source["outcome"] = f"coalesce({source['outcome']}, iif({busy}, '', {failing}))"
        self._db.execute(
            f"CREATE TEMP VIEW roster ({', '.join(source)}) "
            f"AS SELECT {', '.join(source.values())} FROM devices"
        )

    def _device_columns(self) -> set[str]:
        return {row[1] for row in self.query("PRAGMA table_info(devices)")}

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Errors inside are the disk's, or come of what the journal holds."""
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise TransientError(
                f"Cannot use {self._path}: {error}. Check the disk, then start again to resume."
            ) from error
        except (sqlite3.DatabaseError, DecodeError, ValueError, TypeError) as error:
            cause = printable(str(error), 120)
            raise FlareError(
                f"{self._path} is damaged: {cause}. Restore the folder from a backup, or start "
                "a new run with --init and a file from its models folder."
            ) from error


@contextmanager
def reading_journal(path: Path) -> Iterator[Journal]:
    """Open it from outside its server, which may be running."""
    with ExitStack() as stack:
        # To read a journal that was closed cleanly, SQLite makes files beside it. If those
        # belonged to another user, the next server could not write them.
        owner = sys.platform == "win32" or path.stat().st_uid == os.geteuid()
        ours = owner and os.access(path.parent, os.W_OK)
        if not ours and not Path(f"{path}-wal").exists():
            path = Path(shutil.copy(path, stack.enter_context(TemporaryDirectory())))
        yield stack.enter_context(closing(Journal(path, read_only=True)))
