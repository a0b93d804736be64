"""The gateway's TLS, set up so that a device that dials again pays for no certificate.

This is pyOpenSSL, since `ssl` forgets a session after two hours and reads keys only from files.
"""

from collections.abc import Callable
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL

from flare_server.fleet.register import Credentials

SESSION_SECONDS = 7 * 86_400
"""The longest that TLS 1.3 allows."""
_RECORD_BYTES = 1 << 14


def tls_context(credentials: Credentials) -> SSL.Context:
    """By OpenSSL's defaults, resuming takes a new key exchange, and no early data is accepted."""
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)  # For proxies. Devices insist on 1.3.
    context.set_cipher_list(b"ECDHE+AESGCM:ECDHE+CHACHA20")
    # SHA-256 first: a resumed handshake carries three hashes.
    context.set_tls13_ciphersuites(
        b"TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256:TLS_AES_256_GCM_SHA384"
    )
    # With NO_TICKET a ticket only names a session held in memory here, in 32 bytes and not 200.
    context.set_options(
        SSL.OP_NO_TICKET | SSL.OP_CIPHER_SERVER_PREFERENCE | SSL.OP_NO_RENEGOTIATION
    )
    context.set_timeout(SESSION_SECONDS)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    context.set_alpn_select_callback(
        lambda _, offered: b"h2" if b"h2" in offered else SSL.NO_OVERLAPPING_PROTOCOLS
    )
    leaf, *issuers = x509.load_pem_x509_certificates(credentials.chain)
    context.use_certificate(leaf)
    for issuer in issuers:
        context.add_extra_chain_cert(issuer)
    key = load_pem_private_key(credentials.key, password=None)
    assert isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey)
    context.use_privatekey(key)
    return context


class Tls:
    """The server's end of one connection, with no socket. Faults raise `SSL.Error`."""

    def __init__(self, context: SSL.Context) -> None:
        self._connection = SSL.Connection(context)
        self._connection.set_accept_state()
        self._established = False

    def decrypt(self, data: bytes) -> bytes:
        self._connection.bio_write(data)
        if not self._established:
            try:
                self._connection.do_handshake()
            except SSL.WantReadError:
                return b""
            self._established = True
        return _all_of(self._connection.recv)

    def encrypt(self, plain: bytes) -> bytes:
        """With whatever the handshake has yet to say."""
        if plain:
            self._connection.sendall(plain)
        return _all_of(self._connection.bio_read)

    def close(self) -> None:
        """OpenSSL would forget the session of a device that hung up without a farewell."""
        self._connection.set_shutdown(SSL.SENT_SHUTDOWN)


def _all_of(read: Callable[[int], bytes]) -> bytes:
    parts = []
    with suppress(SSL.WantReadError, SSL.ZeroReturnError):
        while part := read(_RECORD_BYTES):
            parts.append(part)
    return b"".join(parts)
