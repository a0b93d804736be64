"""A fleet: the authority that devices trust, the invites, and the register of devices.

All of it is one SQLite file, so any number of processes may use a fleet at once.
"""

import hashlib
import os
import re
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from platformdirs import user_data_path

from flare_common.errors import FlareError, TransientError, printable, suggestion
from flare_common.protocol.invite import TOKEN_BYTES, Invite, find_invites, parse_invite
from flare_common.protocol.link import endorsement
from flare_common.protocol.wire.link_pb2 import Refusal
from flare_common.storage.files import make_folder
from flare_server.fleet.certificates import leaf, new_certificate, read_certificate

FORMAT = 2
FILE = "fleet.db"
MAX_DEVICES = 2_000_000

_SCHEMA = (
    "CREATE TABLE keys (authority BLOB NOT NULL, chain BLOB NOT NULL, key BLOB NOT NULL)",
    "CREATE TABLE invites (token_hash BLOB PRIMARY KEY, places INTEGER, expires REAL)",
    """CREATE TABLE devices (identity TEXT PRIMARY KEY, secret_hash BLOB NOT NULL,
        name TEXT NOT NULL, enrolled REAL NOT NULL, revoked INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX revoked_devices ON devices (identity) WHERE revoked",
)
_SINCE_FORMAT_1 = (
    "ALTER TABLE invites ADD COLUMN labels TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE devices ADD COLUMN labels TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE devices ADD COLUMN last_contact REAL",
    "ALTER TABLE devices ADD COLUMN software TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE devices ADD COLUMN pack TEXT NOT NULL DEFAULT ''",
    f"PRAGMA user_version = {FORMAT}",
)
_HAS_LABEL = "instr(' ' || labels || ' ', ' ' || ? || ' ')"


class Refused(Exception):
    """A device may not go on, for a reason that it is told."""

    def __init__(self, reason: Refusal.Reason) -> None:
        super().__init__(Refusal.Reason.Name(reason).lower().replace("_", " "))
        self.reason = reason


@dataclass(frozen=True, slots=True)
class Member:
    """A device as the register knows it."""

    identity: str
    name: str
    enrolled: float
    """Seconds since 1970, by the server's clock."""
    revoked: bool
    labels: tuple[str, ...] = ()
    last_contact: float | None = None
    software: str = ""
    pack: str = ""
    """The last that it has started. Like `software`, this is the device's own word."""


class Contact(NamedTuple):
    """When a device was heard, and what it said that it runs. None is no news."""

    time: float
    software: str | None = None
    pack: str | None = None


@dataclass(frozen=True, slots=True)
class Credentials:
    """What a gateway presents to devices."""

    chain: bytes
    key: bytes = field(repr=False)
    proof: bytes
    """The authority's word that the chain's first certificate is this fleet's."""
    authority: bytes
    """The public half of the fleet's key."""


class Claim(NamedTuple):
    """Who a device says it is. With hashes alone, whoever reads it cannot pose as the device."""

    secret_hash: bytes
    name: str
    token_hash: bytes

    @classmethod
    def of(cls, secret: bytes, name: str, token: bytes) -> Self:
        return cls(_hash(secret), name, _hash(token))

    @property
    def identity(self) -> str:
        """A device's public name. It has 60 bits, so that it also serves as a node id."""
        return self.secret_hash[:8].hex()[:15]


def identity_of(secret: bytes) -> str:
    return Claim.of(secret, "", b"").identity


def read_label(text: str) -> str:
    if not re.fullmatch(r"[\w.=-]{1,64}", label := text.strip().lower()):
        raise FlareError(
            f"'{printable(text, 80)}' cannot be a label. Use up to 64 letters, digits and . _ = -"
        )
    return label


def usual_folder() -> Path:
    return user_data_path("flare-fl", appauthor=False) / "fleet"


class Fleet:
    """Invites, enrols and revokes devices. The default folder is one for this user account."""

    def __init__(self, folder: str | Path | None = None) -> None:
        folder = self.folder = Path(folder or usual_folder()).expanduser()
        self._path = folder / FILE
        try:
            make_folder(folder, 0o700)
            # Only when absent: closing a descriptor would drop this process's SQLite locks.
            if not self._path.exists():
                self._path.touch(0o600)
        except OSError as error:
            raise FlareError(f"Cannot use the fleet folder {folder}: {error.strerror}.") from error
        with self._transaction() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                for statement in _SCHEMA:
                    db.execute(statement)
                seed = Ed25519PrivateKey.generate().private_bytes_raw()
                db.execute("INSERT INTO keys VALUES (?, ?, ?)", (seed, *new_certificate()))
            if version in (0, 1):
                for statement in _SINCE_FORMAT_1:
                    db.execute(statement)
            elif version != FORMAT:
                raise FlareError(
                    f"The fleet in {folder} has format {version}, and this flare-fl reads format "
                    f"{FORMAT}. Use the flare-fl that made it."
                )
            (seed,) = db.execute("SELECT authority FROM keys").fetchone()
        self._signer = Ed25519PrivateKey.from_private_bytes(seed)
        self.authority = self._signer.public_key().public_bytes_raw()

    @classmethod
    def existing(cls, folder: Path | None = None) -> Self | None:
        """Open a fleet, but never make one."""
        folder = (folder or usual_folder()).expanduser()
        return cls(folder) if os.access(folder / FILE, os.F_OK) else None

    def invite(
        self, devices: int | None = 1, expires: float | None = None, labels: Iterable[str] = ()
    ) -> str:
        """Let `devices` enrol within `expires` seconds, with these labels. None sets no limit."""
        if devices is not None and not 1 <= devices <= MAX_DEVICES:
            raise FlareError(f"An invite is for 1 to {MAX_DEVICES:,} devices, not {devices}.")
        if expires is not None and not expires > 0:
            raise FlareError("An invite must expire in the future. Give a duration above zero.")
        token = secrets.token_bytes(TOKEN_BYTES)
        deadline = None if expires is None else time.time() + expires
        row = _hash(token), devices, deadline, _joined(labels)
        with self._transaction() as db:
            db.execute("INSERT INTO invites VALUES (?, ?, ?, ?)", row)
        return Invite(self.authority, token).text()

    def revoke(self, name_or_identity: str) -> Member | None:
        """Shut a device out and return it. Given an invite's text, withdraw that invite."""
        if find_invites(name_or_identity):
            self._withdraw(parse_invite(name_or_identity))
            return None
        device = self._find(name_or_identity.strip())
        self.shut_out([device.identity])
        return replace(device, revoked=True)

    def shut_out(self, identities: Iterable[str]) -> None:
        """Revoke these, even those that the register does not hold, so that none enrols anew."""
        with self._transaction() as db:
            db.executemany(
                "INSERT INTO devices (identity, secret_hash, name, enrolled, revoked) "
                "VALUES (?, x'', '', 0, 1) "
                "ON CONFLICT (identity) DO UPDATE SET revoked = 1",
                [(identity,) for identity in identities],
            )

    def devices(self, called: str | None = None) -> list[Member]:
        """All of them, or those of one name or identity."""
        with self._transaction(write=False) as db:
            rows = db.execute(
                "SELECT identity, name, enrolled, revoked, labels, last_contact, software, pack "
                "FROM devices WHERE ?1 IS NULL OR name = ?1 OR identity = lower(?1) ORDER BY rowid",
                (called and called.encode(errors="replace").decode(),),
            )
            return [
                Member(identity, name, at, bool(out), tuple(labels.split()), *contact)
                for identity, name, at, out, labels, *contact in rows
            ]

    def relabel(self, name_or_identity: str, labels: Iterable[str]) -> Member:
        """Give a device these labels, in place of those it has."""
        device, text = self._find(name_or_identity.strip()), _joined(labels)
        with self._transaction() as db:
            db.execute("UPDATE devices SET labels = ? WHERE identity = ?", (text, device.identity))
        return replace(device, labels=tuple(text.split()))

    def labelled(self, label: str) -> set[str]:
        with self._transaction(write=False) as db:
            rows = db.execute(f"SELECT identity FROM devices WHERE {_HAS_LABEL}", (label,))
            return {identity for (identity,) in rows}

    def known_label(self, text: str) -> str:
        """The label in its usual spelling. A slip would leave a run waiting for ever."""
        with self._transaction(write=False) as db:
            rows = db.execute("SELECT labels FROM devices UNION SELECT labels FROM invites")
            known = {label for (labels,) in rows for label in labels.split()}
        if (label := read_label(text)) not in known:
            hint = suggestion(label, known) if known else "Give it with 'flare-server label'."
            raise FlareError(f"No device or invite has the label '{label}'. {printable(hint)}")
        return label

    def record(self, contacts: Mapping[str, Contact]) -> None:
        if contacts:
            with self._transaction() as db:
                db.executemany(
                    "UPDATE devices SET last_contact = ?, software = coalesce(?, software), "
                    "pack = coalesce(?, pack) WHERE identity = ?",
                    [(c.time, c.software, c.pack, identity) for identity, c in contacts.items()],
                )

    def revoked(self) -> set[str]:
        with self._transaction(write=False) as db:
            return {row[0] for row in db.execute("SELECT identity FROM devices WHERE revoked")}

    def use_certificate(self, cert: Path, key: Path) -> None:
        """Present this certificate from the gateway's next start. Enrolled devices accept it."""
        pair = read_certificate(cert, key)
        with self._transaction() as db:
            db.execute("UPDATE keys SET chain = ?, key = ?", pair)

    def credentials(self) -> Credentials:
        with self._transaction(write=False) as db:
            chain, key = db.execute("SELECT chain, key FROM keys").fetchone()
        return self.certify(chain, key)

    def certify(self, chain: bytes, key: bytes) -> Credentials:
        """Vouch for a certificate, for good."""
        return Credentials(chain, key, self._signer.sign(endorsement(leaf(chain))), self.authority)

    def admit(self, secret: bytes, name: str, token: bytes) -> list[str]:
        """Recognise a device, or enrol it by its invite's token, and return its labels."""
        (outcome,) = self.admit_all([Claim.of(secret, name, token)])
        if isinstance(outcome, Refused):
            raise outcome
        return outcome

    def admit_all(self, claims: Sequence[Claim]) -> list[list[str] | Refused]:
        """The same for many, in one transaction."""
        outcomes: list[list[str] | Refused] = []
        with self._transaction() as db:
            for claim in claims:
                try:
                    outcomes.append(_admit(db, claim).split())
                except Refused as refusal:
                    outcomes.append(refusal)
        return outcomes

    def _find(self, word: str) -> Member:
        devices = self.devices(word)
        named = [device for device in devices if device.name == word]
        found = (
            [device for device in devices if device.identity == word.lower()]
            or [device for device in named if not device.revoked]
            or named[:1]
        )
        if len(found) == 1:
            return found[0]
        if found:
            identities = ", ".join(device.identity for device in found[:10])
            raise FlareError(f"{len(found)} devices are named '{word}'. Name one of: {identities}.")
        names = {device.name for device in self.devices()}
        hint = printable(suggestion(word, names)) if names else "None has enrolled; check --fleet."
        raise FlareError(f"The fleet in {self.folder} has no device '{printable(word)}'. {hint}")

    def _withdraw(self, invite: Invite) -> None:
        with self._transaction() as db:
            gone = db.execute("DELETE FROM invites WHERE token_hash = ?", (_hash(invite.token),))
            if not gone.rowcount:
                raise FlareError(f"The fleet in {self.folder} has no such invite.")

    @contextmanager
    def _transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        try:
            address = f"{self._path.absolute().as_uri()}?mode=rw"
            with closing(sqlite3.connect(address, timeout=30, uri=True)) as db, db:
                # A commit is the deleting of SQLite's journal, and only EXTRA waits for that.
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA fullfsync = ON")  # macOS otherwise leaves it in a cache.
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
        except sqlite3.OperationalError as error:
            raise TransientError(f"Cannot use {self._path}: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise FlareError(f"{self._path} is damaged ({error}). Restore a backup.") from error


def _admit(db: sqlite3.Connection, claim: Claim) -> str:
    """The device chose its secret, so enrolling again after a lost answer is just recognition."""
    identity = claim.identity
    known = db.execute(
        "SELECT secret_hash, name, revoked, labels FROM devices WHERE identity = ?", (identity,)
    ).fetchone()
    if known is None:
        labels, now = _take_place(db, claim.token_hash), time.time()
        row = (identity, claim.secret_hash, claim.name, now, labels, now)
        db.execute("INSERT INTO devices VALUES (?, ?, ?, ?, 0, ?, ?, '', '')", row)
        return labels
    secret_hash, name, revoked, labels = known
    if revoked:
        raise Refused(Refusal.REVOKED)
    if not secrets.compare_digest(secret_hash, claim.secret_hash):
        raise Refused(Refusal.NOT_INVITED)
    if name != claim.name:
        db.execute("UPDATE devices SET name = ? WHERE identity = ?", (claim.name, identity))
    return str(labels)


def _take_place(db: sqlite3.Connection, token_hash: bytes) -> str:
    """Returns the invite's labels."""
    key = (token_hash,)
    invite = db.execute(
        "SELECT places, expires, labels FROM invites WHERE token_hash = ?", key
    ).fetchone()
    if invite is None:
        raise Refused(Refusal.NOT_INVITED)
    places, expires, labels = invite
    if expires is not None and time.time() > expires:
        raise Refused(Refusal.INVITE_EXPIRED)
    if places == 0:
        raise Refused(Refusal.INVITE_USED)
    # No row is ever deleted, so the last one's number counts them without reading them.
    if (db.execute("SELECT max(rowid) FROM devices").fetchone()[0] or 0) >= MAX_DEVICES:
        raise Refused(Refusal.FULL)
    db.execute("UPDATE invites SET places = places - 1 WHERE token_hash = ?", key)
    return str(labels)


def _joined(labels: Iterable[str]) -> str:
    return " ".join(sorted({*map(read_label, labels)}))


def _hash(secret: bytes) -> bytes:
    # Secrets are random and at least 128 bits long, so a slow hash would add nothing.
    return hashlib.sha256(secret).digest()
