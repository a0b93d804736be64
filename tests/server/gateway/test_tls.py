"""Resumed sessions, seen on the wire between a real device and a real gateway."""

import socket
import ssl
import struct
import threading
from contextlib import suppress

import pytest

from flare_client.link.reconnect import Rest, Route
from flare_client.link.responder import Answer
from flare_common.errors import FlareError
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Joined, Left
from rigs.link_rig import WAIT, Rig, eventually

PRE_SHARED_KEY, EARLY_DATA, KEY_SHARE = 41, 42, 51


class Tap:
    """Passes connections on to `port`, and keeps what each carried up and down."""

    def __init__(self, port):
        self.target, self.connections = port, []
        self.open = threading.Event()
        self.open.set()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self.listener.accept()[0]:
                self.open.wait(WAIT)
                far = socket.create_connection(("127.0.0.1", self.target))
                self.connections.append(carried := (bytearray(), bytearray()))
                for ends in ((near, far, carried[0]), (far, near, carried[1])):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink, kept):
        with source, suppress(OSError):
            try:
                while data := source.recv(65536):
                    kept += data
                    sink.sendall(data)
            finally:
                sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


def extensions(flight):
    """Those of the hello that begins it, by RFC 8446, section 4.1."""
    at = 44 + flight[43]
    at += 3 if flight[5] == 2 else 4 + int.from_bytes(flight[at : at + 2])
    end, at, found = at + 2 + int.from_bytes(flight[at : at + 2]), at + 2, {}
    while at < end:
        kind, size = struct.unpack_from(">HH", flight, at)
        found[kind], at = bytes(flight[at + 4 : at + 4 + size]), at + 4 + size
    return found


@pytest.fixture
def redialling(tmp_path, monkeypatch):
    """A device that hangs up after each answer, and is back at once."""
    monkeypatch.setattr(Route, "plan", lambda route, seconds: Rest.LEAVE)
    with Rig(tmp_path) as rig:
        rig.start()
        rig.callback((tap := Tap(rig.gateway.port)).close)
        device, node = rig.join(port=tap.port, answer=lambda frame: Answer(frame, rest=1))
        yield rig, tap, device, node


def test_a_redial_resumes_with_new_keys_and_no_early_data_in_few_bytes(redialling):
    rig, tap, _, node = redialling
    for _ in range(4):
        assert rig.events.ask(node, b"?") == b"?"
    resumed, shares = tap.connections[1:4], set()
    for up, down in resumed:
        offered, accepted = extensions(up), extensions(down)
        assert PRE_SHARED_KEY in accepted and EARLY_DATA not in offered
        shares |= {offered[KEY_SHARE], accepted[KEY_SHARE], offered[PRE_SHARED_KEY][:36]}
        assert len(up) + len(down) < 1050
    assert len(shares) == 3 * len(resumed)


def test_a_recorded_connection_played_again_delivers_nothing(redialling):
    rig, tap, _, node = redialling
    for _ in range(3):
        rig.events.ask(node, b"?")
    with socket.create_connection(("127.0.0.1", rig.gateway.port), WAIT) as again:
        again.sendall(tap.connections[1][0])
        with suppress(ConnectionResetError):
            while again.recv(65536):
                pass
    assert rig.events.ask(node, b"next") == b"next"


def test_a_session_does_not_let_a_revoked_device_back_in(redialling):
    rig, tap, device, node = redialling
    tap.open.clear()
    rig.events.ask(node, b"?")
    rig.fleet.revoke("camera")
    rig.events.next(Left)
    tap.open.set()
    with pytest.raises(FlareError, match="revoked"):
        device.outcome.result(WAIT)
    assert PRE_SHARED_KEY in extensions(tap.connections[-1][1])


def test_a_gateway_that_does_not_know_the_session_makes_a_new_one(redialling):
    rig, tap, _, node = redialling
    with Gateway("127.0.0.1:0", rig.fleet) as other:
        other.attach((events := []).append)
        tap.target = other.port
        rig.events.ask(node, b"?")
        eventually(lambda: events)
    up, down = tap.connections[1]
    assert isinstance(events[0], Joined)
    assert PRE_SHARED_KEY in extensions(up) and PRE_SHARED_KEY not in extensions(down)


def test_a_session_outlasts_a_slow_pace(redialling):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    address = "127.0.0.1", redialling[0].gateway.port
    with context.wrap_socket(socket.create_connection(address, WAIT)) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        connection.recv(9)
        assert connection.session.ticket_lifetime_hint == 7 * 86_400
