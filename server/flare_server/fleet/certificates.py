"""The TLS certificate that a gateway presents: made here, or brought by the operator."""

from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from flare_common.errors import FlareError


def new_certificate() -> tuple[bytes, bytes]:
    """A certificate and its key, in PEM. It is bare because every handshake pays for its bytes."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "flare")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    ).sign(key, hashes.SHA256())
    return certificate.public_bytes(Encoding.PEM), _pem(key)


def read_certificate(cert: Path, key: Path) -> tuple[bytes, bytes]:
    """An operator's chain and its key, checked and in PEM."""
    try:
        chain_text, key_text = cert.read_bytes(), key.read_bytes()
    except OSError as error:
        raise FlareError(f"Cannot read {error.filename}: {error.strerror}.") from error
    try:
        chain = x509.load_pem_x509_certificates(chain_text)
    except ValueError:
        raise FlareError(f"{cert} holds no certificate. Give a PEM file.") from None
    try:
        private = load_pem_private_key(key_text, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise FlareError(f"{key} holds no usable key. Give a PEM key with no password.") from None
    if not isinstance(private, rsa.RSAPrivateKey) and not (
        isinstance(private, ec.EllipticCurvePrivateKey) and private.curve.name == "secp256r1"
    ):
        raise FlareError(f"The gateway cannot use the kind of key in {key}. Use P-256 or RSA.")
    if private.public_key() != chain[0].public_key():
        raise FlareError(f"{key} is not the key of the first certificate in {cert}.")
    return b"".join(link.public_bytes(Encoding.PEM) for link in chain), _pem(private)


def leaf(chain: bytes) -> bytes:
    """The certificate that a device sees, in DER."""
    return x509.load_pem_x509_certificates(chain)[0].public_bytes(Encoding.DER)


def _pem(key: rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
