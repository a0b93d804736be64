"""Who this device is, and which fleet it trusts."""

import hashlib
import json
import secrets
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from flare_common.errors import FlareError
from flare_common.protocol.invite import read_invite
from flare_common.protocol.link import SECRET_BYTES, endorsement
from flare_common.storage.files import replacing

FORMAT = 1
FILE = "identity.json"


@dataclass(frozen=True, slots=True)
class _Stored:
    seed: bytes = field(repr=False)
    authority: bytes = b""
    token: bytes = field(default=b"", repr=False)
    """Kept from reading the invite until the first welcome, so that a crash between is harmless."""
    certificate: bytes = b""
    """The digest of the last TLS certificate that the authority vouched for."""


class Identity:
    """The device's secret and its fleet's authority, kept in the state folder."""

    def __init__(self, state: Path, invite: Path | None, insecure: bool) -> None:
        self.path = state / FILE
        self._insecure = insecure
        self._saved = _load(self.path)
        self._now = self._saved or _Stored(secrets.token_bytes(32))
        # A service file may go on naming an invite that has been used and deleted.
        if invite and not insecure and (not self._now.authority or invite.exists()):
            given = read_invite(invite)
            if given.authority != self._now.authority:
                self._now = _Stored(self._now.seed, given.authority)
            self._now = replace(self._now, token=given.token)
        if not insecure and not self._now.authority:
            raise FlareError(
                "This device is not enrolled. Run 'flare-server invite > invite.txt' on the "
                "server, and start once with --invite invite.txt."
            )
        # An enrolled device leaves its fleet only when another has welcomed it.
        if self._saved is None or not self._saved.certificate:
            self._save()

    @property
    def secret(self) -> bytes:
        """Differs for each fleet and for --insecure, so that no server can pose as the device."""
        audience = b"" if self._insecure else self._now.authority
        return hashlib.blake2b(audience, key=self._now.seed, digest_size=SECRET_BYTES).digest()

    @property
    def token(self) -> bytes:
        return b"" if self._insecure else self._now.token

    @property
    def enrolled(self) -> bool:
        """Whether the fleet that the device trusts has ever welcomed it."""
        saved = self._saved
        return (
            saved is not None and bool(saved.certificate) and saved.authority == self._now.authority
        )

    def knows(self, certificate: bytes) -> bool:
        return hashlib.sha256(certificate).digest() == self._now.certificate

    def trust(self, certificate: bytes, proof: bytes) -> bool:
        """Accept a certificate that the authority has signed. Names and dates play no part."""
        authority = Ed25519PublicKey.from_public_bytes(self._now.authority)
        try:
            authority.verify(proof, endorsement(certificate))
        except InvalidSignature:
            return False
        self._now = replace(self._now, certificate=hashlib.sha256(certificate).digest())
        return True

    def welcomed(self) -> None:
        if not self._insecure:
            self._now = replace(self._now, token=b"")
            self._save()

    def _save(self) -> None:
        if self._now != self._saved:
            fields = {name: value.hex() for name, value in asdict(self._now).items()}
            with replacing(self.path, 0o600) as draft:
                draft.write_text(
                    json.dumps({"format": FORMAT, **fields, "check": _check(self._now)})
                )
            self._saved = self._now


def _check(stored: _Stored) -> str:
    return hashlib.sha256(b"".join(asdict(stored).values())).hexdigest()[:16]


def _load(path: Path) -> _Stored | None:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) != FORMAT:
            raise FlareError(
                f"{path} has format {version}, and this flare-fl reads format {FORMAT}. "
                "Use the flare-fl that wrote it."
            )
        check = fields.pop("check")
        stored = _Stored(**{name: bytes.fromhex(value) for name, value in fields.items()})
        if check == _check(stored):
            return stored
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FlareError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise FlareError(f"{path} is damaged. Delete it, and enrol again with a new --invite.")
