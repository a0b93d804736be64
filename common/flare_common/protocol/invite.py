"""An invite: the one line of text that lets a device find its fleet and enter it."""

import base64
import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from flare_common.errors import FlareError

VERSION = 1
AUTHORITY_BYTES = 32
TOKEN_BYTES = 18
_CHECKSUM_BYTES = 5
_LETTERS = (AUTHORITY_BYTES + TOKEN_BYTES + _CHECKSUM_BYTES) * 8 // 5
_FILE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Invite:
    """Names a fleet by its key, and holds the token that lets a device in."""

    authority: bytes
    """The fleet's public key."""
    token: bytes = field(repr=False)

    def text(self) -> str:
        body = self.authority + self.token
        letters = base64.b32encode(body + _checksum(body)).decode().lower()
        return f"flare-v{VERSION}-invite-{letters}"


def read_invite(path: Path) -> Invite:
    if find_invites(str(path)):
        raise FlareError(
            "--invite takes a file. Save the invite in one, and give that file's name."
        )
    try:
        with path.open("rb") as file:
            content = file.read(_FILE_BYTES)
    except OSError as error:
        raise FlareError(f"Cannot read the invite {path}: {error.strerror}.") from error
    return parse_invite(content.decode("ascii", errors="ignore"), str(path))


def find_invites(text: str) -> set[tuple[str, str]]:
    """Each invite's version and letters. Whatever mail or an editor may add is passed over."""
    letters = re.sub("[^a-z0-9]", "", text.lower())
    return set(re.findall(rf"flarev(\d{{1,4}})invite(?=(.{{0,{_LETTERS}}}))", letters))


def parse_invite(text: str, source: str = "The text") -> Invite:
    found = find_invites(text)
    if not found:
        raise FlareError(f"{source} holds no invite. Make one with 'flare-server invite'.")
    if len(found) > 1:
        raise FlareError(f"{source} holds {len(found)} different invites. Keep one.")
    version, letters = found.pop()
    if int(version) != VERSION:
        raise FlareError(
            f"{source} holds an invite of version {version}, and this flare-fl reads version "
            f"{VERSION}. Upgrade flare-fl on this machine, or ask for a new invite."
        )
    if re.fullmatch(f"[a-z2-7]{{{_LETTERS}}}", letters):
        content = base64.b32decode(letters.upper())
        body = content[:-_CHECKSUM_BYTES]
        if content.endswith(_checksum(body)):
            return Invite(body[:AUTHORITY_BYTES], body[AUTHORITY_BYTES:])
    raise FlareError(f"{source} holds an invite that is cut short or mistyped. Copy it again.")


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]
