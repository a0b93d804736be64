"""The device against a scripted HTTP/2 peer, which does what balancers do."""

import socket
import ssl
import struct
import threading
from contextlib import ExitStack

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from hyperframe.frame import GoAwayFrame

from flare_client.link.responder import Answer
from flare_common.protocol.wire.link_pb2 import Down, Up
from flare_server.fleet.certificates import new_certificate
from flare_server.fleet.register import Fleet
from rigs.link_rig import WAIT, Device, eventually

GRPC = [(":status", "200"), ("content-type", "application/grpc")]


class Peer:
    def __init__(self, connection):
        self.socket = connection
        self.http = H2Connection(H2Configuration(client_side=False, header_encoding="ascii"))
        self.http.initiate_connection()
        self.headers = {}
        assert self.read().HasField("hello")

    def read(self):
        while data := self.socket.recv(65536):
            for event in self.http.receive_data(data):
                if isinstance(event, events.RequestReceived):
                    self.headers = dict(event.headers)
                if isinstance(event, events.DataReceived):
                    return Up.FromString(event.data[5:])

    def write(self, *messages, raw=b""):
        for body in map(Down.SerializeToString, messages):
            self.http.send_data(1, struct.pack(">BI", 0, len(body)) + body)
        self.socket.sendall(self.http.data_to_send() + raw)

    def welcome_and_ask(self, raw=b""):
        self.http.send_headers(1, GRPC)
        self.write(Down(welcome=True), Down(frame=b"?"), raw=raw)


@pytest.fixture
def meet(tmp_path):
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(WAIT)

        def accept():
            connection = stack.enter_context(listener.accept()[0])
            connection.settimeout(WAIT)
            return connection

        def meet(**options):
            port = listener.getsockname()[1]
            device = Device(port, tmp_path / "d", **{"insecure": True} | options)
            return stack.enter_context(device), accept

        yield meet


def test_a_graceful_goaway_lets_the_answer_out_and_then_the_device_moves_on(meet, caplog):
    pinged = threading.Event()
    _, accept = meet(answer=lambda frame: Answer(b"%d" % pinged.wait(WAIT)))
    peer = Peer(accept())
    peer.welcome_and_ask(GoAwayFrame(last_stream_id=2**31 - 1).serialize())
    peer.write(Down(probe=True), raw=GoAwayFrame(last_stream_id=1).serialize())
    assert peer.read().here
    pinged.set()
    assert peer.read() == Up(frame=b"1", rest=1, leaving=True)
    peer.http.send_headers(1, [("grpc-status", "0")], end_stream=True)
    peer.write()
    Peer(accept())
    assert "No link" not in caplog.text


@pytest.mark.parametrize(
    ("headers", "said"),
    [
        ([(":status", "502"), ("content-type", "text/html")], "HTTP status 502"),
        ([(":status", "200"), ("content-type", "text/html")], "a web server answered"),
        ([*GRPC, ("grpc-status", "14"), ("grpc-message", "no%20way%1b[2J")], "14 (no way [2J)"),
        ([*GRPC, ("grpc-status", "12"), ("grpc-message", "%zz\xff")], "status 12 (%zz"),
        (GRPC, "no gRPC status"),
    ],
)
def test_a_balancers_refusal_is_logged_and_retried(meet, caplog, headers, said):
    _, accept = meet()
    peer = Peer(accept())
    peer.http.send_headers(1, headers, end_stream=True)
    peer.write()
    eventually(lambda: said in caplog.text)
    Peer(accept())


@pytest.mark.parametrize(
    ("end", "said"),
    [
        (lambda http: http.reset_stream(1, 8), "reset (CANCEL)"),
        (lambda http: http.close_connection(2), "shut down (INTERNAL_ERROR)"),
        (lambda http: http.close_connection(last_stream_id=0), "shut down (NO_ERROR)"),
        (lambda http: http.send_headers(1, [("grpc-status", "14")], True), "gRPC status 14"),
    ],
)
def test_only_the_gateways_own_ending_shows_that_a_last_answer_arrived(meet, caplog, end, said):
    _, accept = meet(answer=lambda frame: Answer(b"done", finished=True))
    peer = Peer(accept())
    peer.welcome_and_ask()
    assert peer.read().leaving
    end(peer.http)
    peer.write()
    Peer(accept())
    assert said in caplog.text


def test_a_server_of_http_1_is_named(meet, caplog):
    meet()[1]().sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    eventually(lambda: "gRPC needs HTTP/2" in caplog.text)


def test_a_proxy_can_route_by_the_servers_name(meet):
    assert Peer(meet(host="localhost")[1]()).headers[":authority"] == "localhost"


@pytest.mark.parametrize(("host", "name"), [("localhost", "localhost"), ("127.0.0.1", None)])
def test_tls_names_a_host_and_no_address(meet, tmp_path, host, name):
    (tmp_path / "pem").write_bytes(b"".join(new_certificate()))
    (tmp_path / "invite").write_text(Fleet(tmp_path / "fleet").invite())
    context, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(tmp_path / "pem")
    context.sni_callback = lambda _, name, __: names.append(name)
    _, accept = meet(host=host, insecure=False, invite=tmp_path / "invite")
    context.wrap_socket(accept(), server_side=True).close()
    assert names == [name]
