"""Two gateways and a run on a real nats-server, with the product's own devices' links."""

import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from flare_client.link.responder import Answer
from flare_common.errors import FlareError, TransientError
from flare_common.protocol.link import Timing
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.fleet.certificates import new_certificate
from flare_server.gateway.broker.address import read_broker
from flare_server.gateway.connections import Limits
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Joined, Left, Received, Revoked
from rigs.broker import GatewayThread, Nats
from rigs.deployment import is_listening
from rigs.link_rig import WAIT, Events, Rig, eventually

TIMING = Timing(probe=3)


class Spread(Rig):
    def __init__(self, folder):
        super().__init__(folder)
        self.timing = TIMING
        self.nats = self.enter_context(Nats(folder))
        self.broker = read_broker(self.nats.url)

    def run(self, broker=None):
        return Gateway(None, self.fleet, broker=broker or self.broker, timing=TIMING)

    def serve(self):
        self.events = Events(self.enter_context(self.run()))
        return self.events

    def gateway(self, timing=TIMING, **limits):
        own = self.fleet.certify(*new_certificate())
        return self.enter_context(GatewayThread(self.broker, own, timing, Limits(**limits)))


@pytest.fixture
def rig(tmp_path):
    with Spread(tmp_path) as rig:
        yield rig


def test_an_invite_a_revocation_and_a_clone_mean_the_same_at_every_gateway(rig):
    rig.invite.write_text(rig.fleet.invite(1))
    events, first, second = rig.serve(), rig.gateway(), rig.gateway()
    original, node = rig.join(port=first.port)
    assert events.ask(node, b"?") == b"?"
    assert "used up" in str(rig.device("another", second.port).outcome.exception(WAIT))
    shutil.copytree(rig.folder / "camera", rig.folder / "copy")
    assert "is a clone" in str(rig.device("copy", second.port).outcome.exception(WAIT))
    assert events.ask(node, b"still?") == b"still?"
    eventually(lambda: rig.fleet.devices()[0].software)
    rig.fleet.revoke(rig.fleet.devices()[0].identity)
    assert (events.next(Left).node, events.next(Revoked).node) == (node, node)
    assert "revoked" in str(original.outcome.exception(WAIT))
    assert "revoked" in str(rig.device("copy", second.port).outcome.exception(WAIT))


def test_the_limit_on_answers_reaches_a_gateway(rig):
    events, gateway = rig.serve(), rig.gateway()
    events.gateway.limit_frames(10)
    _, node = rig.join(port=gateway.port)
    events.gateway.send([(node, bytes(11))])
    assert events.next(Left).node == node


def test_devices_leave_a_gateway_that_is_full_or_gone_for_another(rig):
    events, gateways = rig.serve(), [rig.gateway(devices=1) for _ in range(3)]
    addresses = ",127.0.0.1:".join(str(gateway.port) for gateway in gateways)
    nodes = {rig.join(name=name, port=addresses)[1] for name in "ab"}
    states = {state.name: state.devices for state in events.gateway.states()}
    leaving = next(g for g in gateways if states.get(f"127.0.0.1:{g.port}"))
    leaving.stop()

    def shown():
        return sorted((state.state, state.devices) for state in events.gateway.states())

    eventually(lambda: shown() == [("serving", 1), ("serving", 1), ("stopped", 0)])

    def answered():
        events.gateway.send((node, b"?") for node in nodes)
        while not events.queue.empty():
            if isinstance(event := events.queue.get(), Received):
                nodes.discard(event.node)
        return not nodes

    eventually(answered)


def test_a_delta_crosses_the_broker_once_and_a_large_answer_gets_through(rig):
    events, gateway = rig.serve(), rig.gateway()
    events.gateway.limit_frames(10**8)
    brief = {"port": gateway.port, "answer": lambda frame: Answer(frame[-8:])}
    nodes = [rig.join(name=f"device-{n}", **brief)[1] for n in range(6)]
    delta, before = os.urandom(3_000_000), rig.nats.bytes_carried()
    for node in nodes:
        request = wire.Request(ticket=node % 1000 + 1, deltas=[delta]).SerializeToString()
        assert events.ask(node, request) == delta[-8:]
    # On a busy machine, a part may be sent twice.
    assert len(delta) < rig.nats.bytes_carried() - before < 3 * len(delta)
    _, echo = rig.join(name="echo", port=gateway.port)
    assert events.ask(echo, 3 * delta) == 3 * delta


def test_devices_keep_their_streams_through_a_restart_of_the_broker_and_of_the_run(rig, caplog):
    caplog.set_level("INFO")
    gateway = rig.gateway()
    with rig.run() as run:
        rig.events = Events(run)
        _, node = rig.join(port=gateway.port)
        rig.nats.kill()
        run.send([(node, b"meanwhile")])
        rig.nats.start()
        assert rig.events.next(Received).frame == b"meanwhile"
    events = rig.serve()
    assert events.next(Joined).node == node
    assert events.ask(node, b"?") == b"?"
    assert caplog.text.count("Connected to 127.0.0.1") == 1


def test_a_gateway_with_no_run_closes_its_port_until_there_is_one(rig):
    gateway = rig.gateway(replace(TIMING, patience=2))
    eventually(lambda: not is_listening(gateway.port))
    events = rig.serve()
    assert events.ask(rig.join(port=gateway.port)[1], b"?") == b"?"


def test_two_runs_of_a_fleet_need_a_channel_each(rig):
    rig.serve()
    with pytest.raises(TransientError, match="Another run"), rig.run():
        pass
    with rig.run(read_broker(f"{rig.nats.url}/second")) as second:
        assert second.states() == []


@pytest.mark.parametrize(
    ("blocks", "login", "trusted", "said"),
    [
        ("tls login", "flare:right", True, None),
        ("tls login", "flare:wrong", True, "refuses the login"),
        ("tls login", "flare:right", False, "does not pass"),
        ("tls", "flare:right", True, "lets anyone in"),
        ("login", "flare:right", True, "has no TLS"),
    ],
)
def test_a_broker_off_loopback_must_have_tls_and_a_login(tmp_path, blocks, login, trusted, said):
    for name in ("broker", "other"):
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"]
        request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=broker"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(["openssl", *request.split(), *names, *files], check=True)
    written = {
        "tls": f'tls {{cert_file: "{tmp_path}/broker.pem", key_file: "{tmp_path}/broker.key"}}',
        "login": "authorization {user: flare, password: right}",
    }
    (tmp_path / "login").write_text(login + "\n")
    with Nats(tmp_path, "\n".join(map(written.get, blocks.split()))) as nats:
        ca = tmp_path / ("broker.pem" if trusted else "other.pem")
        broker = replace(read_broker(nats.url, tmp_path / "login", ca), remote=True)
        if said:
            with pytest.raises(FlareError, match=said), Gateway(None, None, broker=broker):
                pass
        else:
            with Gateway(None, None, broker=broker) as run, GatewayThread(broker, None):
                eventually(run.states)
