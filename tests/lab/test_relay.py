import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flare_lab.relay import Relay


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def connect(relay, server):
    return socket.create_connection(("127.0.0.1", relay.port)), server.accept()[0]


def read_to_end(end):
    with end, end.makefile("rb") as stream:
        return stream.read()


def send_and_close(end, data):
    with end:
        end.sendall(data)


def test_each_direction_is_counted_and_delayed(server):
    with Relay(server.getsockname()[1], round_trip=0.2) as relay:
        device, far = connect(relay, server)
        began = time.monotonic()
        device.sendall(b"ask")
        assert far.recv(9) == b"ask"
        send_and_close(far, b"answer")
        assert read_to_end(device) == b"answer"
        assert time.monotonic() - began >= 0.2
        assert (relay.up, relay.down, relay.total) == (3, 6, 9)


def test_connections_share_the_rate(server):
    data = bytes(range(250)) * 400
    with Relay(server.getsockname()[1], rate=500_000) as relay, ThreadPoolExecutor(4) as pool:
        devices, fars = zip(*(connect(relay, server) for _ in range(2)), strict=True)
        began = time.monotonic()
        for device in devices:
            pool.submit(send_and_close, device, data)
        assert list(pool.map(read_to_end, fars)) == [data, data]
        assert time.monotonic() - began >= 0.4


def test_a_slow_link_holds_its_sender_back(server):
    with Relay(server.getsockname()[1], rate=32_000) as relay:
        device, far = connect(relay, server)
        with device, far, pytest.raises(TimeoutError):
            device.settimeout(0.5)
            device.sendall(bytes(1_000_000))


def test_a_missing_server_closes_the_connection(server):
    port = server.getsockname()[1]
    server.close()
    with Relay(port) as relay:
        assert read_to_end(socket.create_connection(("127.0.0.1", relay.port))) == b""
        assert relay.total == 0
