"""The gateway as grpcio's own client sees it, which also shows that the wire is plain gRPC."""

import errno
import os
import queue
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import grpc
import pytest

from flare_common.errors import FlareError, TransientError
from flare_common.protocol.invite import parse_invite
from flare_common.protocol.link import METHOD, PART_BYTES, SERVICE, WIRE_VERSION, Timing
from flare_common.protocol.wire.link_pb2 import Down, Hello, Refusal, Up
from flare_server.fleet.register import Fleet, identity_of
from flare_server.gateway.connections import Limits
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Joined, Left, Received, Revoked
from rigs.link_rig import WAIT, Events, eventually


class Call:
    def __init__(self, channel):
        self._outbox = queue.SimpleQueue()
        method = channel.stream_stream(f"/{SERVICE}/{METHOD}", None, Down.FromString)
        self.inbox = method(iter(self._outbox.get, None), timeout=WAIT)

    def send(self, raw=None, **fields):
        self._outbox.put(Up(**fields).SerializeToString() if raw is None else raw)
        return self

    def hello(self, number=1, **fields):
        defaults = {"version": WIRE_VERSION, "secret": bytes([number]) * 16, "process": 1}
        return self.send(hello=Hello(**defaults | fields))

    def read(self):
        return next(self.inbox)

    def refusal(self):
        return list(self.inbox)[-1].refusal.reason

    def close(self):
        self.inbox.cancel()
        self._outbox.put(None)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(fleet=None, **options):
            gateway = stack.enter_context(Gateway("127.0.0.1:0", fleet, **options))

            def call():
                address = f"127.0.0.1:{gateway.port}"
                own = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
                if fleet is None:
                    channel = grpc.insecure_channel(address, own)
                else:
                    roots = grpc.ssl_channel_credentials(fleet.credentials().chain)
                    name = ("grpc.ssl_target_name_override", "flare")
                    channel = grpc.secure_channel(address, roots, [*own, name])
                made = Call(stack.enter_context(channel))
                stack.callback(made.close)
                return made

            return gateway, Events(gateway), call

        yield start


def test_a_stock_client_enrols_over_tls_and_a_stranger_hears_only_no(start, tmp_path):
    fleet = Fleet(tmp_path)
    _, events, call = start(fleet)
    assert list(call().hello().inbox) == [Down(refusal=Refusal(reason=Refusal.NOT_INVITED))]
    assert call().hello(token=parse_invite(fleet.invite()).token, name="a\x1b[2J\n").read().welcome
    joined = events.next(Joined)
    assert (joined.name, joined.identity) == ("a [2J", fleet.devices()[0].identity)
    assert 1 < joined.node < 2**63


def test_a_revoked_device_is_reported_once_whether_it_is_there_or_away(start, tmp_path):
    fleet = Fleet(tmp_path)
    token, away = parse_invite(fleet.invite(2)).token, bytes(16)
    fleet.admit(away, "away", token)
    fleet.revoke("away")
    gateway, events, call = start(fleet, timing=Timing(probe=0.2))
    assert events.next(Revoked).identity == identity_of(away)
    call().hello(token=token, name="there")
    there = events.next(Joined)
    fleet.revoke("there")
    assert events.next(Left).node == there.node
    assert events.next(Revoked) == Revoked(there.node, there.identity)
    later = Events(gateway)
    assert {later.next(Revoked).identity for _ in range(2)} == {identity_of(away), there.identity}


def test_attach_starts_with_who_is_there(start):
    gateway, events, call = start()
    call().hello()
    assert events.next(Joined) == Events(gateway).next(Joined)


def test_another_version_is_told_the_servers(start):
    refusal = start()[2]().hello(version=WIRE_VERSION + 1).read().refusal
    assert (refusal.reason, refusal.version) == (Refusal.VERSION, WIRE_VERSION)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([{"raw": b"\xff\xff"}], Refusal.MALFORMED),
        ([{"frame": b"asked"}, {"frame": b"unasked"}], Refusal.MALFORMED),
        ([{"part": b""}], Refusal.MALFORMED),
        ([{"challenge": True}], Refusal.MALFORMED),
        ([{"part": bytes(PART_BYTES)}] * 2, Refusal.TOO_LARGE),
        ([{"frame": bytes(2 * PART_BYTES)}], None),
    ],
)
def test_a_bad_stream_is_dropped_and_others_go_on(start, messages, reason):
    gateway, events, call = start()
    gateway.limit_frames(PART_BYTES + 10)
    good, good_node = call().hello(1), events.next(Joined).node
    bad, bad_node = call().hello(2), events.next(Joined).node
    gateway.send([(bad_node, b"?"), (good_node, b"?"), (12345, b"nobody")])
    assert [bad.read(), bad.read()][1].frame == b"?"
    for message in messages:
        bad.send(**message)
    if reason is None:
        with suppress(grpc.RpcError):
            assert list(bad.inbox) == []
    else:
        assert bad.refusal() == reason
    if messages[0] == {"frame": b"asked"}:
        events.next(Received)
    assert events.next(Left).node == bad_node
    good.send(frame=b"!")
    assert events.next(Received) == Received(good_node, b"!")


def test_random_bytes_admit_nobody(start, tmp_path, caplog):
    _, events, call = start(Fleet(tmp_path))
    rng = random.Random(0)
    hello = Up(hello=Hello(version=1, secret=bytes(16), name="n", token=bytes(18)))
    for _ in range(40):
        raw = bytearray(hello.SerializeToString())
        for _ in range(rng.randint(1, 4)):
            raw[rng.randrange(len(raw))] = rng.randrange(256)
        assert call().send(bytes(raw)).send(b"").refusal() != Refusal.UNSPECIFIED
    assert events.queue.empty()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_restarted_device_replaces_its_dead_stream(start):
    _, events, call = start(timing=Timing(probe=0.2))
    old, node = call().hello(process=1), events.next(Joined).node
    assert call().hello(process=2).read().welcome
    assert [message.WhichOneof("kind") for message in old.inbox] == ["welcome", "probe"]
    assert (events.next(Left).node, events.next(Joined).node) == (node, node)


def test_a_reconnect_is_reported_only_if_a_request_was_lost(start):
    gateway, events, call = start()
    call().hello()
    node = events.next(Joined).node
    second = call().hello()
    assert second.read().welcome
    assert events.queue.empty()
    gateway.send([(node, b"?")])
    assert second.read().frame == b"?"
    assert call().hello().read().welcome
    assert events.next(Joined).node == node


def test_a_request_waits_for_a_device_that_left_to_rest(start):
    gateway, events, call = start()
    first, node = call().hello(), events.next(Joined).node
    gateway.send([(node, b"1")])
    first.read(), first.read()
    assert list(first.send(frame=b"!", rest=600, leaving=True).inbox) == []
    events.next(Received)
    gateway.send([(node, b"2")])
    second = call().hello()
    assert (second.read().welcome, second.read().frame) == (True, b"2")
    assert events.queue.empty()


def test_silence_ends_devices_and_strangers(start):
    _, events, call = start(timing=Timing(heartbeat=0.1, patience=1, probe=0.4))
    stranger, device = call(), call().hello()
    events.next(Joined)
    events.next(Left)
    assert device.refusal() == Refusal.SILENT
    assert list(stranger.inbox) == []


def test_limits_on_devices_and_strangers(start):
    _, _, call = start(limits=Limits(devices=1, strangers=2))
    oldest = call().send(challenge=True)
    oldest.read()
    call().send(challenge=True).read()
    assert call().hello(1).read().welcome
    assert oldest.refusal() == Refusal.BUSY
    assert call().hello(2).refusal() == Refusal.FULL


def test_joins_wait_their_turn(start):
    _, events, call = start(limits=Limits(joins=10))
    started = time.monotonic()
    for number in range(5):
        call().hello(number)
    assert len({events.next(Joined).node for _ in range(5)}) == 5
    assert time.monotonic() - started > 0.35


@pytest.mark.parametrize("dedicated", [False, True])
def test_only_a_dedicated_process_has_its_limits_changed(dedicated):
    code = f"""
import gc, resource, types
from flare_server.gateway.gateway import Gateway
from flare_server.gateway.process import Stream, dedicate_process
resource.setrlimit(resource.RLIMIT_NOFILE, (500, 900))
before = gc.get_threshold()
{dedicated} and dedicate_process()
with Gateway("127.0.0.1:0", None):
    streams = [Stream(types.SimpleNamespace(peer=str)) for _ in range(100)]
    gc.collect()
    print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], gc.get_threshold() == before)
"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said == ("900 False\n" if dedicated else "500 True\n")


def test_a_gateway_says_when_open_files_run_short(start, monkeypatch, caplog):
    monkeypatch.setattr("flare_server.gateway.listener.most_connections", lambda limits: 2)
    _, _, call = start(timing=Timing(probe=0.2))
    assert all(call().hello(number).read().welcome for number in range(2))
    eventually(lambda: "ulimit -n" in caplog.text)


def test_the_default_address_listens_on_a_kernel_without_ipv6(monkeypatch):
    class Ipv4Only(socket.socket):
        def __init__(self, family=-1, *others, **named):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
            super().__init__(family, *others, **named)

    monkeypatch.setattr(socket, "socket", Ipv4Only)
    with Gateway("[::]:0", None) as gateway:
        socket.create_connection(("127.0.0.1", gateway.port)).close()


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (OSError(errno.EADDRNOTAVAIL, "Not yet"), True),
        (socket.gaierror(socket.EAI_AGAIN, "Not yet"), True),
        (OSError(errno.EACCES, "Not ever"), False),
    ],
)
def test_an_address_that_is_not_up_yet_is_worth_a_retry(monkeypatch, error, passes):
    monkeypatch.setattr(socket, "create_server", Mock(side_effect=error))
    with pytest.raises(FlareError, match=error.strerror) as caught, Gateway("127.0.0.1:0", None):
        pass
    assert isinstance(caught.value, TransientError) == passes


def test_a_taken_port_is_named(start):
    port = start()[0].port
    with (
        pytest.raises(FlareError, match=f"Port {port} .* is taken"),
        Gateway(f"127.0.0.1:{port}", None),
    ):
        pass
