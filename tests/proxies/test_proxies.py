"""The link through real proxies. `make test-proxies` runs these."""

import random
import re
import subprocess
import threading
import time

import pytest

from flare_client.link.responder import Answer
from flare_common.protocol.link import TIMING, Timing
from flare_lab.relay import Relay
from flare_server.transport import Joined, Left, Received
from rigs.deployment import TINY_TASK, Deployment, free_port, is_listening, wait_until
from rigs.link_rig import WAIT, Rig, eventually
from rigs.proxies import TITLES, Balancer, make_certificate

every_kind = pytest.mark.parametrize("kind", TITLES)
SLOW_LOSS = """
import time

def loss(model, batch):
    time.sleep(1 if model.training else 0)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


class Proxied(Rig):
    def behind(self, kind, timing=TIMING, idle="1d"):
        """The relay counts what passes between the device and the balancer."""
        certificate = make_certificate(self.folder)
        if kind != "haproxy-tcp":
            self.fleet.use_certificate(*certificate)
        events = self.start(timing)
        self.balancer = self.enter_context(Balancer(kind, self.folder, self.gateway.port, idle))
        self.relay.target = self.balancer.port
        return events

    def device(self, name="camera", **options):
        return super().device(name, **{"host": "localhost"} | options)


@pytest.fixture
def rig(tmp_path):
    with Proxied(tmp_path) as rig:
        yield rig


@every_kind
def test_devices_enrol_and_large_frames_and_last_answers_arrive(rig, caplog, kind):
    events = rig.behind(kind)
    rig.gateway.limit_frames(10**7)
    joined = [rig.join(name=name, answer=lambda f: Answer(f, finished=not f)) for name in "abc"]
    for device, node in joined:
        for size in (1, 5_000_000, 0):
            frame = random.Random(size).randbytes(size)
            assert events.ask(node, frame) == frame
        assert device.outcome.result(5) is None
        events.next(Left)
    assert rig.relay.connections == 3
    assert "No link" not in caplog.text


@every_kind
def test_a_revoked_device_hears_why(rig, kind):
    rig.behind(kind)
    device, _ = rig.join()
    rig.fleet.revoke("camera")
    assert "revoked" in str(device.outcome.exception(WAIT))


@every_kind
def test_training_longer_than_the_idle_timeout_counts(rig, caplog, kind):
    events = rig.behind(kind, Timing(probe=1), idle="2s")
    _, node = rig.join(answer=lambda frame: time.sleep(5) or Answer(b"trained"))
    rig.gateway.send([(node, b"")])
    while not isinstance(event := events.queue.get(timeout=WAIT), Received):
        if isinstance(event, Joined):  # As the round protocol does, ask again.
            rig.gateway.send([(node, b"")])
    assert event.frame == b"trained"
    said = re.search(r"closes connections after (\S+) s", caplog.text)
    assert float(said[1]) == pytest.approx(2, abs=0.5)
    assert rig.relay.connections == 3


@every_kind
def test_a_reset_during_a_rest_is_learnt_from(rig, kind):
    events = rig.behind(kind, Timing(probe=0.5, lead=0.5), idle="1s")
    _, node = rig.join(answer=lambda frame: Answer(frame, rest=10))
    events.ask(node, b"1")
    for expected in (Left, Joined, Left, Joined):
        events.next(expected)
    assert rig.relay.connections == 3
    # From now on it leaves by itself, and the gateway keeps its place.
    assert [events.ask(node, frame) for frame in (b"2", b"3")] == [b"2", b"3"]
    assert rig.relay.connections == 4


@every_kind
def test_a_reload_in_mid_training_loses_nothing(rig, caplog, kind):
    events, asked, reloaded = rig.behind(kind), threading.Event(), threading.Event()
    _, node = rig.join(answer=lambda frame: asked.set() or Answer(b"%d" % reloaded.wait(WAIT)))
    rig.gateway.send([(node, b"")])
    assert asked.wait(WAIT)
    rig.balancer.reload()
    time.sleep(2)
    reloaded.set()
    assert events.next(Received).frame == b"1"
    assert [events.ask(node, b"") for _ in range(3)] == [b"1"] * 3
    assert "No link" not in caplog.text
    assert rig.relay.connections == (1 if kind == "haproxy-tcp" else 2)


@pytest.mark.parametrize(("kind", "status"), [("nginx", 502), ("haproxy-http", 503)])
def test_a_server_that_is_down_behind_a_balancer_is_waited_for(rig, caplog, kind, status):
    rig.behind(kind)
    with Balancer(kind, rig.folder, target=free_port()) as forlorn:
        rig.relay.target = forlorn.port
        rig.device()
        eventually(lambda: f"HTTP status {status}" in caplog.text)
        rig.relay.target = rig.balancer.port
    rig.events.next(Joined)


@pytest.mark.parametrize("kind", ["haproxy-tcp", "haproxy-http"])
def test_another_name_is_not_routed_to_the_server(rig, caplog, kind):
    events = rig.behind(kind)
    rig.device(host="127.0.0.1")
    eventually(lambda: "No link" in caplog.text)
    assert events.queue.empty()


def test_a_connect_proxy_with_a_password(rig, caplog):
    events, port = rig.start(), free_port()
    config = rig.folder / "tinyproxy.conf"
    config.write_text(
        f"Listen 127.0.0.1\nPort {port}\nTimeout 60\nConnectPort {rig.gateway.port}\n"
        "BasicAuth me secret\nLogLevel Error\n"
    )
    proxy = rig.enter_context(subprocess.Popen(["tinyproxy", "-d", "-c", config]))
    rig.callback(proxy.kill)
    wait_until(lambda: is_listening(port), 20)
    for target, login, said in (
        (rig.gateway.port, "", "'407"),
        (rig.relay.port, "me:secret@", "'403"),
    ):
        with rig.device(port=target, proxy=f"http://{login}127.0.0.1:{port}"):
            eventually(lambda said=said: said in caplog.text)
    _, node = rig.join(port=rig.gateway.port, proxy=f"http://me:secret@127.0.0.1:{port}")
    assert events.ask(node, bytes(500_000)) == bytes(500_000)


@pytest.mark.parametrize("kind", ["haproxy-tcp", "nginx"])
def test_a_whole_run_whose_steps_outlast_the_idle_timeout(tmp_path, kind):
    task = tmp_path / "slow.py"
    task.write_text(TINY_TASK.read_text() + SLOW_LOSS)
    certificate = make_certificate(tmp_path)
    with (
        Deployment(tmp_path, task, timing=Timing(probe=1)) as fleet,
        Balancer(kind, tmp_path, fleet.server_port, "2s") as balancer,
        Relay(balancer.port) as counter,
    ):
        server = fleet.server("--rounds", 3, "--certificate", *certificate)
        wait_until(fleet.listening)
        device = fleet.device(0, 1, address=f"localhost:{counter.port}")
        assert [process.wait(120) for process in (server, device)] == [0, 0]
        assert [line["devices"] for line in fleet.records()] == [1, 1, 1]
        assert counter.connections <= 4
