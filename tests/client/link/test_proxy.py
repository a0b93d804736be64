import socket
import threading
from contextlib import suppress

import pytest

from flare_client.link.proxy import past_reply, read_proxy
from flare_common.errors import FlareError
from flare_server.transport import Joined
from rigs.link_rig import WAIT, Rig, eventually


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://proxy:3128/", ("proxy", 3128, "")),
        (" proxy ", ("proxy", 80, "")),
        ("HTTP://me:p%40ss@[::1]:8080", ("::1", 8080, "me:p@ss")),
        ("http://me:p@ss/#@proxy:1", ("proxy", 1, "me:p@ss/#")),
    ],
)
def test_a_proxy_as_people_type_it(url, expected):
    proxy = read_proxy(url)
    assert (proxy.host, proxy.port, proxy.login) == expected


@pytest.mark.parametrize("url", ["socks5://h:1", "https://me:secret@h", "me:secret@h:x", "h:1/p"])
def test_a_bad_proxy_is_refused_without_its_password(url):
    with pytest.raises(FlareError, match="http://HOST:PORT") as caught:
        read_proxy(url)
    assert "secret" not in str(caught.value)


def test_a_reply_may_come_in_any_pieces():
    reply = b"HTTP/1.0 200 Connection established\r\nVia: 1.1 gate\r\n\r\n"
    assert {past_reply(reply[:end]) for end in range(len(reply))} == {None}
    assert past_reply(reply + b"early") == b"early"


@pytest.mark.parametrize(
    "reply", [b"SSH-2.0", b"HTTP/" + bytes(70_000), b"HTTP/1.1 x\r\n\r\n"], ids=len
)
def test_what_is_no_proxy_is_told_at_once(reply):
    with pytest.raises(ConnectionError, match="not an HTTP proxy"):
        past_reply(reply)


def carry(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)


@pytest.mark.parametrize("secure", [True, False])
def test_a_device_gets_in_through_a_proxy_that_first_refuses(tmp_path, caplog, secure):
    with Rig(tmp_path) as rig, socket.create_server(("127.0.0.1", 0)) as proxy:
        events = rig.start(secure=secure)
        proxy.settimeout(WAIT)
        url = f"http://me:secret@127.0.0.1:{proxy.getsockname()[1]}"
        rig.device(host="localhost", insecure=not secure, proxy=url)
        with proxy.accept()[0] as near:
            request = near.recv(4096).decode()
            near.sendall(b"HTTP/1.1 407 Who are you\r\n\r\n")
            eventually(lambda: "407 Who are you" in caplog.text)
        assert request.startswith(f"CONNECT localhost:{rig.relay.port} HTTP/1.1\r\n")
        assert "\r\nProxy-Authorization: Basic bWU6c2VjcmV0\r\n" in request

        near = rig.enter_context(proxy.accept()[0])
        far = rig.enter_context(socket.create_connection(("127.0.0.1", rig.gateway.port)))
        near.recv(4096)
        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        for ends in ((near, far), (far, near)):
            threading.Thread(target=carry, args=ends, daemon=True).start()
        assert events.ask(events.next(Joined).node, bytes(100_000)) == bytes(100_000)
        assert rig.relay.connections == 0
        assert "secret" not in caplog.text
