"""`serve` against a real gateway, over loopback."""

import logging
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from flare_client.link.responder import Answer
from flare_client.rounds import device as rounds
from flare_client.rounds.store import Store
from flare_common.errors import FlareError
from flare_common.protocol.greeting import ROUND_PROTOCOL
from flare_common.protocol.link import Timing
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.fleet.register import Fleet
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Joined, Left, Received
from rigs.link_rig import WAIT, Device, Events, Rig, eventually

QUICK = Timing(heartbeat=0.3, patience=1.5, probe=1, lead=0.5)


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


def waits(device, caplog, cause):
    eventually(lambda: cause in caplog.text)
    assert "keeps its state" in caplog.text
    assert not device.outcome.done()


def fails(device, cause):
    with pytest.raises(FlareError, match=cause):
        device.outcome.result(WAIT)


@pytest.mark.parametrize("secure", [True, False])
def test_frames_of_any_size_travel_and_the_identity_lasts(rig, secure):
    events = rig.start(secure=secure)
    rig.gateway.limit_frames(10**7)
    device, node = rig.join(insecure=not secure)
    for size in (0, 1, 32_768, 32_769, 10**7):
        frame = random.Random(size).randbytes(size)
        assert events.ask(node, frame) == frame
    device.close()
    assert (device.outcome.result(0), events.next(Left).node) == (None, node)
    assert rig.join(insecure=not secure, invite=None, host="localhost")[1] == node


def test_a_round_costs_under_600_socket_bytes_with_start_up(rig):
    events = rig.start()
    _, node = rig.join(answer=lambda frame: Answer(bytes(128 + 27)))
    for _ in range(100):
        events.ask(node, bytes(256 + 28))
    assert rig.relay.total / 100 < 600


def test_finished_returns_and_fatal_raises_after_delivery(rig):
    events = rig.start()
    device, node = rig.join(answer=lambda frame: Answer(b"done", finished=True))
    assert events.ask(node, b"") == b"done"
    assert device.outcome.result(10) is None
    events.next(Left)
    device, node = rig.join(answer=lambda frame: Answer(b"no", fatal="Wrong task."), stay=True)
    assert events.ask(node, b"") == b"no"
    fails(device, "Wrong task")


def test_a_last_answer_does_not_wait_for_a_server_that_has_gone(rig):
    asked, gone = threading.Event(), threading.Event()

    def answer(frame):
        asked.set()
        return Answer(b"", finished=gone.wait(WAIT))

    with Gateway("127.0.0.1:0", rig.fleet) as gateway:
        device = Device(gateway.port, rig.folder / "d", rig.invite, answer, timing=QUICK)
        rig.enter_context(device)
        gateway.send([(Events(gateway).next(Joined).node, b"")])
        assert asked.wait(WAIT)
    gone.set()
    assert device.outcome.result(WAIT) is None


def test_a_device_waits_for_its_server_and_stays_for_the_next(rig, caplog):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        device = Device(
            port, rig.folder / "d", rig.invite, lambda f: Answer(f, finished=True), stay=True
        )
        rig.enter_context(device)
        eventually(lambda: "connection refused. Retrying" in caplog.text and device.idled)
    for run in (b"first", b"second"):
        with Gateway(f"127.0.0.1:{port}", rig.fleet) as gateway:
            events = Events(gateway)
            assert events.ask(events.next(Joined).node, run) == run


def test_revoking_ends_a_live_connection_and_no_secret_is_logged(rig, caplog):
    caplog.set_level(logging.INFO)
    events = rig.start()
    device, node = rig.join()
    Fleet(rig.fleet.folder).revoke("camera")
    fails(device, "revoked")
    assert events.next(Left).node == node
    fails(rig.device(), "revoked")
    assert "camera" in caplog.text
    assert rig.invite.read_text()[-20:] not in caplog.text


def test_a_clone_is_refused_even_while_the_original_trains(rig):
    events, refused = rig.start(), threading.Event()
    _, node = rig.join(answer=lambda frame: Answer(b"%d" % refused.wait(WAIT)))
    rig.gateway.send([(node, b"")])
    shutil.copytree(rig.folder / "camera", rig.folder / "copy")
    fails(rig.device("copy"), "clone")
    refused.set()
    assert events.next(Received).frame == b"1"


def test_another_fleets_server_is_refused_and_hears_no_hello(rig, caplog):
    rig.start()
    rig.join()[0].close()
    rig.events.next(Left)
    other = rig.folder / "other"
    other.write_text(Fleet(rig.folder / "other fleet").invite())
    with rig.device(invite=other) as device:
        waits(device, caplog, "not the one in this device's invite")
    assert "Refused" not in caplog.text
    rig.join(invite=None)


def test_a_device_outlasts_a_foreign_server_and_asks_it_seldom(rig, caplog):
    timing = Timing(lead=2)
    rig.start(timing)
    device, node = rig.join()
    rig.events.ask(node, b"")
    identity, home = (rig.folder / "camera" / "identity.json").read_bytes(), rig.relay.target
    with Gateway("127.0.0.1:0", Fleet(rig.folder / "foreign")) as foreign:
        rig.relay.target = foreign.port
        rig.relay.cut()
        waits(device, caplog, "not the one in this device's invite")
        dials = rig.relay.connections
        time.sleep(0.7)
        assert rig.relay.connections == dials
    rig.relay.target = home
    assert (rig.events.next(Left).node, rig.events.next(Joined).node) == (node, node)
    assert (rig.folder / "camera" / "identity.json").read_bytes() == identity


def test_a_device_outlasts_a_register_that_has_forgotten_it(rig, caplog):
    rig.start(Timing(lead=0.2))
    register = rig.fleet.folder / "fleet.db"
    old = register.read_bytes()
    rig.join()[0].close()
    node, new = rig.events.next(Left).node, register.read_bytes()
    register.write_bytes(old)
    waits(rig.device(invite=None), caplog, "has forgotten this device")
    register.write_bytes(new)
    assert rig.events.next(Joined).node == node


def test_a_device_tells_a_server_of_another_round_protocol_and_tries_again(rig, caplog):
    events = rig.start(Timing(lead=0.2, probe=0.05))
    device, node = rig.join(answer=rounds.Device(None, Store(rig.folder)).answer)

    def greet(version):
        request = wire.Request(greeting=wire.Greeting(version=version))
        return wire.Reply.FromString(events.ask(node, request.SerializeToString()))

    assert "Upgrade flare-fl on this device" in greet(ROUND_PROTOCOL + 1).failure.text
    events.next(Left)
    waits(device, caplog, "Upgrade flare-fl on this device")
    events.next(Joined)
    assert greet(ROUND_PROTOCOL).HasField("unbriefed")


def test_bad_invites_name_the_cause(rig):
    rig.start()
    rig.invite.write_text(rig.fleet.invite(1))
    rig.join()
    fails(rig.device("second"), "used up")
    rig.invite.write_text(rig.fleet.invite(1, expires=1e-6))
    fails(rig.device("second"), "expired")


@pytest.mark.parametrize(("secure", "cause"), [(True, "uses TLS"), (False, "without TLS")])
def test_insecure_on_one_end_only(rig, caplog, secure, cause):
    rig.start(secure=secure)
    waits(rig.device(insecure=secure), caplog, cause)


@pytest.mark.parametrize(("version", "older"), [(0, "this device"), (99, "the server")])
def test_a_version_mismatch_says_which_end_to_upgrade(rig, caplog, monkeypatch, version, older):
    monkeypatch.setattr("flare_client.link.handshake.WIRE_VERSION", version)
    rig.start()
    waits(rig.device(), caplog, f"Upgrade flare-fl on {older}")


def test_something_else_on_the_port_is_retried(rig, caplog):
    with socket.create_server(("127.0.0.1", 0)) as portal:
        portal.settimeout(WAIT)
        device = rig.enter_context(Device(portal.getsockname()[1], rig.folder / "d", rig.invite))
        for _ in range(2):
            with portal.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 302 Found\r\n\r\n")
    assert "TLS failed" in caplog.text
    assert not device.outcome.done()


def test_an_operators_certificate_passes_whatever_its_name_and_dates(rig):
    rig.start()
    device, node = rig.join()
    device.close()
    key = rsa.generate_private_key(65537, 2048)
    name = x509.Name.from_rfc4514_string("CN=elsewhere.example")
    dates = datetime(2090, 1, 1), datetime(2091, 1, 1)
    cert = x509.CertificateBuilder(name, name, key.public_key(), 5, *dates).sign(
        key, hashes.SHA256()
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    both = rig.folder / "both.pem"
    form = serialization.PrivateFormat.TraditionalOpenSSL
    both.write_bytes(cert.public_bytes(pem) + key.private_bytes(pem, form, plain))
    rig.fleet.use_certificate(both, both)
    rig.start()
    assert rig.join(invite=None)[1] == node
    assert rig.fleet.credentials().chain == cert.public_bytes(pem)


def test_long_training_keeps_the_link(rig):
    events = rig.start(QUICK)
    _, node = rig.join(answer=lambda frame: time.sleep(2.5) or Answer(b"trained"))
    assert events.ask(node, b"") == b"trained"
    assert rig.relay.connections == 1


def test_a_slow_transfer_counts_as_life(rig):
    events = rig.start(QUICK, rate=200_000)
    _, node = rig.join()
    assert events.ask(node, bytes(450_000)) == bytes(450_000)
    assert rig.relay.connections == 1


def test_after_a_silent_drop_an_old_answer_stays_off_the_new_stream(rig):
    events, asked, back = rig.start(QUICK), threading.Event(), threading.Event()

    def answer(frame):
        asked.set()
        back.wait(WAIT)
        return Answer(frame)

    _, node = rig.join(answer=answer)
    rig.gateway.send([(node, b"old")])
    assert asked.wait(WAIT)
    rig.relay.forget()
    while not isinstance(event := events.queue.get(timeout=WAIT), Joined):
        assert event == Left(node)
    back.set()
    assert events.ask(node, b"new") == b"new"


def test_a_rest_is_silent_and_outlasts_the_heartbeat(rig):
    events = rig.start(QUICK)
    _, node = rig.join(answer=lambda frame: Answer(frame, rest=600))
    events.ask(node, b"")
    before = rig.relay.up
    time.sleep(2.5)
    assert rig.relay.up == before
    assert events.ask(node, b"early") == b"early"


def test_a_device_learns_to_leave_when_the_path_forgets(rig, caplog):
    caplog.set_level(logging.INFO, "flare_client")
    timing = Timing(heartbeat=30, patience=10, probe=1, lead=0.5)
    events = rig.start(timing, forgets_after=1)
    _, node = rig.join(answer=lambda frame: Answer(frame, rest=2.2))
    events.ask(node, b"1")
    eventually(lambda: rig.relay.connections == 2)
    rig.relay.forgets_after = None
    eventually(lambda: caplog.text.count("Connected") == 2)
    assert events.ask(node, b"2") == b"2"
    assert events.ask(node, b"held for its return") == b"held for its return"
    assert rig.relay.connections == 3


def test_training_that_outlasts_a_proxys_patience_counts(rig, caplog):
    events = rig.start(Timing(heartbeat=30, probe=0.5), closes_after=2)
    trained = threading.Event()
    _, node = rig.join(answer=lambda frame: Answer(b"%d" % trained.wait(WAIT)))
    eventually(lambda: "closes connections after" in caplog.text)
    eventually(lambda: events.queue.qsize() == 4)
    assert [type(events.queue.get()) for _ in range(4)] == [Left, Joined] * 2
    threading.Timer(4.5, trained.set).start()
    assert events.ask(node, b"") == b"1"
    assert rig.relay.connections == 3


def test_a_rest_that_a_proxy_cuts_short_is_spent_away(rig):
    events = rig.start(Timing(heartbeat=30, probe=0.2, lead=0.4), closes_after=0.3)
    _, node = rig.join(answer=lambda frame: Answer(frame, rest=5))
    asked = time.monotonic()
    events.ask(node, b"")
    for kind in (Left, Joined, Left, Joined):
        events.next(kind)
    assert 4 < time.monotonic() - asked < 6
    assert rig.relay.connections == 3


def test_the_allowance_stops_a_download_and_holds_after_a_restart(rig, caplog):
    events = rig.start()
    device, node = rig.join(allowance=200_000)
    rig.gateway.send([(node, bytes(10**6))])
    events.next(Left)
    eventually(lambda: "Paused" in caplog.text)
    assert 100_000 < rig.relay.total < 200_000
    device.close()
    caplog.clear()
    rig.device(allowance=200_000)
    eventually(lambda: "Paused" in caplog.text)
    assert rig.relay.connections == 1


def test_the_connection_imports_nothing_heavy():
    code = "import sys, flare_client.link.connection; "
    code += "print({'torch', 'flwr', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("stay", [False, True])
def test_a_device_with_no_server_says_that_the_run_may_be_over(rig, caplog, stay):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with Device(reserved.getsockname()[1], rig.folder / "d", rig.invite, stay=stay):
            eventually(lambda: "No link" in caplog.text)
    assert ("exits when its run is complete" in caplog.text) != stay
