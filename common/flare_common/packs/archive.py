"""A pack's format: a ZIP file whose comment signs all that comes before it."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from flare_common.console.config import Frozen
from flare_common.console.units import format_size
from flare_common.errors import FlareError, TransientError, printable
from flare_common.packs.keys import fingerprint
from flare_common.protocol.wire import round_pb2 as wire

FORMAT = 1
MANIFEST = "flare-pack.json"
MOST_BYTES = 4_000_000
MOST_UNPACKED_BYTES = 16_000_000
MOST_FILES = 1000
LAST_SERIAL = 2**63 - 1

_CONTEXT = b"flare pack\0"
_SEAL = re.compile(rb"[0-9a-f]{192}")
"""The public key and then the signature, in hex."""
_SEAL_BYTES = 192
_PART = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[\w.+ -]*[\w+-]", re.IGNORECASE)
"""A name that is an ordinary file on every system. That rules out "..", drives and devices."""
_LONGEST_PATH = 200
_SLIM_DOWN = "Leave data out of it, and give weights to the run with --init."


class Manifest(Frozen):
    """What a pack says of itself."""

    task: str
    """The task's file."""
    serial: int = Field(ge=0, le=LAST_SERIAL)
    """A device takes no pack with a lower one than it has run."""
    imports: tuple[Annotated[str, Field(pattern=r"^\w+$")], ...] = ()
    """Modules that must be installed."""
    requires: tuple[str, ...] = ()
    """Packages that must be installed, as pip would be told."""

    @property
    def title(self) -> str:
        return f"{PurePosixPath(self.task).stem} #{self.serial}"


@dataclass(frozen=True)
class Pack:
    """A pack whose signature holds, and whose files can only land inside a folder."""

    data: bytes = field(repr=False)
    key: bytes
    manifest: Manifest
    files: Mapping[str, bytes] = field(repr=False)

    @property
    def offer(self) -> wire.Offer:
        digest, serial = hashlib.sha256(self.data).digest(), self.manifest.serial
        return wire.Offer(sha256=digest, size=len(self.data), key=self.key, serial=serial)

    def unpack(self, folder: Path) -> Path:
        """Write the files into an empty folder, and return the task's."""
        try:
            for name, content in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        except OSError as error:
            raise TransientError(f"Cannot unpack the task in {folder}: {error}.") from error
        return folder / self.manifest.task


def write_pack(files: Mapping[str, bytes], manifest: Manifest, key: Ed25519PrivateKey) -> Pack:
    described = json.dumps({"format": FORMAT} | manifest.model_dump()).encode()
    entries = [(MANIFEST, described), *sorted(files.items())]
    _check_entries([(name, len(content)) for name, content in entries])
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in entries:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)
        archive.comment = bytes(_SEAL_BYTES)
    return read_pack(sealed(packed.getvalue()[:-_SEAL_BYTES], key), None)


def sealed(body: bytes, key: Ed25519PrivateKey) -> bytes:
    return body + (key.public_key().public_bytes_raw() + key.sign(_CONTEXT + body)).hex().encode()


def read_pack_file(path: Path, trusted: Collection[bytes] | None) -> Pack:
    try:
        with path.open("rb") as file:
            return read_pack(file.read(MOST_BYTES + 1), trusted)
    except OSError as error:
        raise FlareError(f"Cannot read the pack {path}: {error.strerror}.") from error


def read_pack(data: bytes, trusted: Collection[bytes] | None) -> Pack:
    """Nothing is parsed until the signature holds. With `trusted` None, any key will do."""
    check_size(len(data))
    body, seal = data[:-_SEAL_BYTES], data[-_SEAL_BYTES:]
    if not _SEAL.fullmatch(seal):
        raise FlareError("The pack has no signature. Make it with 'flare-server pack'.")
    key, signature = bytes.fromhex(seal[:64].decode()), bytes.fromhex(seal[64:].decode())
    if trusted is not None:
        check_signer(key, trusted)
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, _CONTEXT + body)
    except InvalidSignature:
        raise FlareError("The pack was altered after it was signed. Pack it again.") from None
    try:
        files = _files_in(data)
        fields = dict(json.loads(files.pop(MANIFEST)))
        if (version := fields.pop("format")) != FORMAT:
            raise FlareError(
                f"The pack has format {version!r:.20}, and this flare-fl reads format {FORMAT}. "
                "Upgrade flare-fl here, or pack the task with this version."
            )
        manifest = Manifest.model_validate(fields)
        if manifest.task not in files or not manifest.task.endswith(".py"):
            raise KeyError(manifest.task)
    except _MALFORMED as error:
        raise FlareError(
            f"The pack is malformed ({type(error).__name__}). Make it with 'flare-server pack'."
        ) from error
    return Pack(data, key, manifest, files)


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise FlareError(f"The pack is over the limit of {format_size(MOST_BYTES)}. {_SLIM_DOWN}")


def check_unpacked_size(files: int, size: int) -> None:
    if files > MOST_FILES or size > MOST_UNPACKED_BYTES:
        most = f"{MOST_FILES:,} files or {format_size(MOST_UNPACKED_BYTES)}"
        raise FlareError(f"The pack unpacks to over {most}. {_SLIM_DOWN}")


def check_signer(key: bytes, trusted: Collection[bytes]) -> None:
    if key not in trusted:
        raise FlareError(
            f"The pack is signed by the key {fingerprint(key)}, which this device does not trust. "
            f"Sign it with {' or '.join(sorted(map(fingerprint, trusted)))}."
        )


_MALFORMED = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OverflowError),
    *(KeyError, RuntimeError, TypeError, ValueError),
)


def _files_in(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries, files = archive.infolist(), {}
        _check_entries([(entry.orig_filename, entry.file_size) for entry in entries])
        for entry in entries:
            # zipfile puts no bound on what its other methods unpack at once.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(entry.compress_type)
            with archive.open(entry) as file:
                files[entry.filename] = file.read(entry.file_size + 1)
    return files


def _check_entries(entries: list[tuple[str, int]]) -> None:
    check_unpacked_size(len(entries), sum(size for _, size in entries))
    for name, _ in entries:
        if len(name.encode()) > _LONGEST_PATH or not all(map(_PART.fullmatch, name.split("/"))):
            raise FlareError(
                f"A pack cannot hold the path '{printable(name, 80)}'. Keep its files inside the "
                "task's folder, under plain names."
            )
    paths = [PurePosixPath(name.casefold()) for name, _ in entries]
    taken = {folder for path in paths for folder in path.parents}
    for path in paths:
        if path in taken:
            raise FlareError(f"The pack has two things named '{path}', case aside. Rename one.")
        taken.add(path)
