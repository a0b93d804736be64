"""The gateway against a scripted HTTP/2 peer, which does what balancers and broken clients do."""

import socket
from contextlib import ExitStack, suppress

import pytest
from h2 import events
from h2.connection import H2Connection
from h2.errors import ErrorCodes

from flare_common.protocol.framing import framed
from flare_common.protocol.link import METHOD, SERVICE, WIRE_VERSION, Timing
from flare_common.protocol.wire.link_pb2 import Hello, Up
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Joined, Left
from rigs.link_rig import WAIT, Events


class Peer:
    def __init__(self, connection):
        self.socket, self.http, self._events = connection, H2Connection(), []
        self.http.initiate_connection()

    def call(self, number=1, path=f"/{SERVICE}/{METHOD}", body=None):
        stream = self.http.get_next_available_stream_id()
        place = {":method": "POST", ":scheme": "http", ":authority": "flare", ":path": path}
        self.http.send_headers(stream, list(place.items()))
        hello = Up(hello=Hello(version=WIRE_VERSION, secret=bytes([number]) * 16))
        self.http.send_data(stream, body or framed(hello.SerializeToString()))
        return stream

    def next(self, kind):
        self.socket.sendall(self.http.data_to_send())
        while not any(isinstance(event, kind) for event in self._events):
            if not (data := self.socket.recv(65536)):
                raise ConnectionError
            self._events += self.http.receive_data(data)
        self._events.remove(found := next(e for e in self._events if isinstance(e, kind)))
        return found

    def wait_until_dropped(self, after=b""):
        """Raises TimeoutError if it is not."""
        with suppress(ConnectionError):
            self.socket.sendall(self.http.data_to_send() + after)
            while self.socket.recv(65536):
                pass


@pytest.fixture
def start(caplog):
    with ExitStack() as stack:

        def start(**options):
            gateway = stack.enter_context(Gateway("127.0.0.1:0", None, **options))
            address = "127.0.0.1", gateway.port
            return Events(gateway), lambda: Peer(
                stack.enter_context(socket.create_connection(address, WAIT))
            )

        yield start
    assert not [r for r in caplog.get_records("call") if r.levelname == "ERROR"]


def test_a_second_call_at_once_is_refused_and_a_later_one_served(start):
    heard, dial = start()
    peer = dial()
    first, second = peer.call(1), peer.call(2)
    reset = peer.next(events.StreamReset)
    assert (reset.stream_id, reset.error_code) == (second, ErrorCodes.REFUSED_STREAM)
    assert peer.next(events.DataReceived).stream_id == first
    heard.next(Joined)
    peer.http.reset_stream(first)
    third = peer.call(3)
    assert peer.next(events.DataReceived).stream_id == third
    assert {type(heard.queue.get(timeout=WAIT)) for _ in range(2)} == {Left, Joined}


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ({"path": "/grpc.health.v1.Health/Check"}, b"12"),
        ({"body": b"\x01\x00\x00\x00\x01z"}, b"8"),
        ({"body": b"\x00\xff\xff\xff\xff"}, b"8"),
    ],
)
def test_a_call_that_cannot_be_served_does_not_end_as_a_success(start, call, status):
    peer = start()[1]()
    peer.call(**call)
    assert dict(peer.next(events.ResponseReceived).headers)[b"grpc-status"] == status


@pytest.mark.parametrize(
    "said", [b"GET / HTTP/1.1\r\n\r\n", b"\xff\xff\xff" + bytes(1 << 20)], ids=len
)
def test_what_is_not_http_2_is_dropped_before_it_fills_memory(start, said):
    peer = start()[1]()
    if said.startswith(b"GET"):
        peer.http.clear_outbound_data_buffer()
    peer.wait_until_dropped(said)


def test_a_connection_with_no_call_is_dropped_and_makes_room(start, monkeypatch):
    monkeypatch.setattr("flare_server.gateway.listener.most_connections", lambda limits: 1)
    _, dial = start(timing=Timing(patience=0.5))
    dial().wait_until_dropped()
    (peer := dial()).call()
    peer.next(events.DataReceived)
    (extra := dial()).call(2)
    with pytest.raises(ConnectionError):
        extra.next(events.DataReceived)


def test_a_download_waits_for_the_window(start):
    heard, dial = start()
    (peer := dial()).call()
    peer.next(events.DataReceived)
    heard.gateway.send([(heard.next(Joined).node, bytes(300_000))])
    received = 0
    while received < 300_000:  # h2 raises if more comes than it has allowed.
        received += (size := peer.next(events.DataReceived).flow_controlled_length)
        peer.http.acknowledge_received_data(size, 1)
