"""A load generator: thousands of devices in one process, each on a TLS connection of its own.

They check the gateway's proof, enrol, and answer the round protocol as `fleet_scale`'s puppets do.
To leave the machine to what is measured, HTTP/2's frames are packed here, and TLS is pyOpenSSL's,
whose handshake can cost a quarter of `ssl`'s. They dial loopback only, from an address of their
own, and stop at a time that they are given.
"""

import os
import resource
import select
import socket
import struct
import time
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ec import SECP256R1
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL

from benchmarks.fleet_scale import Puppet
from flare_client.link.http2 import STREAM, Call
from flare_common.protocol import link
from flare_common.protocol.framing import framed, take_message
from flare_common.protocol.wire.link_pb2 import Down, Hello, Up

HANDSHAKES = 32
"""At once."""
DATA, RESET, SETTINGS, GOAWAY, ACK = 0, 3, 4, 7, 1
HEAD = struct.Struct(">IBI")
"""A frame's length and type, its flags, and its stream."""
OPENING = Call(None, True, 1 << 30).data_to_send()


class Device:
    __slots__ = ("crowd", "frames", "messages", "name", "puppet", "secured", "socket", "spoke")

    def __init__(self, crowd, name):
        self.crowd, self.name, self.puppet = crowd, name, Puppet(crowd.payloads)
        self.frames, self.messages, self.secured, self.spoke = bytearray(), bytearray(), False, 0
        plain = socket.create_connection(("127.0.0.1", crowd.port), source_address=crowd.source)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.setblocking(False)
        self.socket = SSL.Connection(crowd.tls, plain)
        self.socket.set_connect_state()

    def read(self):
        with suppress(SSL.WantReadError):
            if not self.secured:
                self.socket.do_handshake()
                self.secured = True
                self.say(Up(challenge=True), before=OPENING)
            self.frames += self.socket.recv(1 << 14)
        while len(self.frames) >= HEAD.size:
            size, kind = divmod(HEAD.unpack_from(self.frames)[0], 256)
            if len(self.frames) < (end := HEAD.size + size):
                break
            assert kind not in (RESET, GOAWAY), f"{self.name} was cut off"
            if kind == DATA:
                self.messages += self.frames[HEAD.size : end]
            elif kind == SETTINGS and not self.frames[4] & ACK:
                self.socket.send(HEAD.pack(SETTINGS, ACK, 0))
            del self.frames[:end]
        while (message := take_message(self.messages)) is not None:
            self.hear(Down.FromString(message))

    def hear(self, message):
        kind, crowd = message.WhichOneof("kind"), self.crowd
        if kind == "frame":
            self.say(Up(frame=self.puppet.reply(message.frame)))
        elif kind == "proof":
            certificate = self.socket.get_peer_certificate(as_cryptography=True)
            crowd.check(certificate.public_bytes(Encoding.DER), message.proof)
            who = {"secret": os.urandom(link.SECRET_BYTES), "name": self.name, "process": 1}
            self.say(Up(hello=Hello(version=link.WIRE_VERSION, token=crowd.invite.token, **who)))
        elif kind == "welcome":
            crowd.welcomed += 1
        else:
            assert kind is None, f"{self.name} was told {message}"

    def say(self, message, before=b""):
        data, self.spoke = framed(message.SerializeToString()), time.monotonic()
        self.socket.send(before + HEAD.pack(len(data) << 8 | DATA, 0, STREAM) + data)


class Crowd:
    """`number` chooses its address, so that each crowd has all the ports."""

    def __init__(self, number, port, invite, payloads):
        self.number, self.port, self.invite, self.payloads = number, port, invite, payloads
        self.source, self.welcomed, self._checked = (f"127.0.1.{1 + number}", 0), 0, set()
        self.tls = SSL.Context(SSL.TLS_CLIENT_METHOD)
        self.tls.set_alpn_protos([b"h2"])
        self.tls.set_mode(SSL.MODE_RELEASE_BUFFERS)
        self.tls.set_tmp_ecdh(SECP256R1())  # One small key share, as a device sends.

    def check(self, certificate, proof):
        if certificate not in self._checked:
            authority = Ed25519PublicKey.from_public_bytes(self.invite.authority)
            authority.verify(proof, link.endorsement(certificate))
            self._checked.add(certificate)

    def run(self, size, seconds):
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(files, 65_536), files))
        poll, devices, parent = select.epoll(), {}, os.getppid()
        end, beat_at = time.monotonic() + seconds, 0
        while (now := time.monotonic()) < end and os.getppid() == parent:
            while len(devices) < min(size, self.welcomed + HANDSHAKES):
                device = Device(self, f"device-{self.number}-{len(devices)}")
                devices[device.socket.fileno()] = device
                poll.register(device.socket, select.EPOLLIN)
                device.read()
            for descriptor, _ in poll.poll(1):
                devices[descriptor].read()
            if now > beat_at:
                beat_at, silent_since = now + 10, now - link.TIMING.heartbeat + 10
                for device in devices.values():
                    if 0 < device.spoke < silent_since:
                        device.say(Up())
