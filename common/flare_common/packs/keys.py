"""The keys that sign packs: Ed25519, in the PEM files that OpenSSL also reads and writes."""

import hashlib
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from flare_common.errors import FlareError
from flare_common.storage.files import replacing

_FILE_BYTES = 10_000


def write_new_key(path: Path) -> Path:
    """Write a private key to `path`, and return the file that holds its public half."""
    public = Path(f"{path}.pub")
    for file in (path, public):
        if file.exists():
            raise FlareError(
                f"{file} exists, and a lost key cannot be made again. Name a new file."
            )
    key, text = Ed25519PrivateKey.generate(), pem.Encoding.PEM
    with replacing(path, 0o600) as draft:
        draft.write_bytes(key.private_bytes(text, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    with replacing(public) as draft:
        draft.write_bytes(
            key.public_key().public_bytes(text, pem.PublicFormat.SubjectPublicKeyInfo)
        )
    return public


def read_private_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = pem.load_pem_private_key(_read(path), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise FlareError(
            f"{path} is not an Ed25519 private key without a passphrase. "
            "Give the FILE of 'flare-server keygen FILE'."
        )
    return key


def read_public_key(path: Path) -> bytes:
    try:
        key = pem.load_pem_public_key(_read(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise FlareError(
            f"{path} is not an Ed25519 public key. Give the FILE.pub of 'flare-server keygen "
            "FILE', and keep FILE itself off the devices."
        )
    return key.public_bytes_raw()


def fingerprint(public_key: bytes) -> str:
    """What people call a key."""
    return hashlib.sha256(public_key).hexdigest()[:12]


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_FILE_BYTES)
    except OSError as error:
        raise FlareError(f"Cannot read the key {path}: {error.strerror}.") from error
