"""The supervisor against a scripted server, with a stand-in for the worker's process."""

import hashlib
import random
import shutil
import subprocess
import sys
import threading

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from typer.testing import CliRunner

from flare_client import cli, main
from flare_client.link.responder import Answer
from flare_client.options import Options
from flare_client.packs import supervisor
from flare_client.packs.worker import Died
from flare_common.errors import FlareError
from flare_common.packs.keys import read_private_key, write_new_key
from flare_common.protocol.greeting import ROUND_PROTOCOL, brief_id
from flare_common.protocol.wire import round_pb2 as wire
from rigs.packs import signed

PART = 1000
NOISE = [("noise", random.Random(0).randbytes(2500))]


class Bench:
    def __init__(self, folder):
        self.folder, self.state, self.now = folder, folder / "state", 0
        self.trust = [write_new_key(folder / name) for name in ("old", "new")]
        self.key, self.new_key = (read_private_key(folder / name) for name in ("old", "new"))
        self.started, self.deaths, self.sent = [], 0, 0
        self.restart()

    def restart(self, stay=True):
        options = Options(state=self.state, trust=self.trust, stay=stay)
        self.device = supervisor.Supervisor(options, threading.Event(), lambda: self.now)

    def start_worker(self, options, task):
        self.started.append({path.name: path.read_bytes() for path in task.parent.iterdir()})
        return self

    def ask(self, frame, give_up):
        if self.deaths:
            self.deaths -= 1
            raise Died("exited with 3")
        return Answer(wire.Reply(status=wire.Status()).SerializeToString())

    def stop(self, patience):
        pass

    def request(self, **job):
        self.answer = self.device.answer(wire.Request(**job).SerializeToString())
        return wire.Reply.FromString(self.answer.frame)

    def offer(self, data, parts=1000, **claims):
        """Returns why the device refuses. By default the offer claims all that would pass."""
        public, digest = self.key.public_key().public_bytes_raw(), hashlib.sha256(data).digest()
        claims = {"sha256": digest, "size": len(data), "key": public, "serial": 99} | claims
        brief = wire.Brief(run=b"run", pack=wire.Offer(**claims))
        reply = self.request(greeting=wire.Greeting(version=ROUND_PROTOCOL, brief=brief_id(brief)))
        if reply.HasField("unbriefed"):
            reply = self.request(brief=brief)
        while reply.HasField("wants_pack") and (parts := parts - 1) >= 0:
            part = data[reply.wants_pack :][:PART]
            self.sent += len(part)
            reply = self.request(pack_part=wire.PackPart(offset=reply.wants_pack, data=part))
        return "" if reply.HasField("status") else reply.failure.text or "unfinished"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(supervisor, "Worker", bench.start_worker)
    return bench


def test_a_pack_is_fetched_once_across_cuts_and_restarts(bench):
    pack = signed(bench.key, NOISE)
    assert bench.offer(pack, parts=2) == "unfinished"
    for _ in range(2):
        bench.restart()
        assert bench.offer(pack) == ""
    assert (bench.sent, bench.answer.pack) == (len(pack), "task #1")


def test_an_unsound_pack_starts_nothing_and_leaves_the_device_ready_for_the_next(bench):
    key, good = bench.key, signed(bench.key, serial=5)
    assert bench.offer(good) == ""
    outside = {p: c for p, c in contents(bench.folder).items() if bench.state not in p.parents}
    newer, huge = signed(key, serial=6), [("noise", random.Random(0).randbytes(4_000_000))]
    for cause, pack, claims in [
        ("altered", newer[:50] + b"x" + newer[51:], {}),
        ("does not trust", signed(Ed25519PrivateKey.generate(), serial=6), {}),
        ("no newer than #5", signed(key, serial=4), {}),
        ("no newer than #5", signed(key, NOISE, serial=5), {}),
        ("no newer than #5", signed(bench.new_key, serial=4), {}),
        ("over the limit", signed(key, huge, serial=6), {}),
        ("another size", signed(key, huge, serial=7), {"size": 1500}),
        ("another pack", newer, {"sha256": b"../../../x"}),
        ("cannot hold the path", signed(key, [("../../../x.py", "")], serial=6), {}),
        ("cannot hold the path", signed(key, [(f"{bench.folder}/x.py", "")], serial=6), {}),
        ("lacks: no_such", signed(key, serial=6, imports=["no_such"]), {}),
    ]:
        assert cause in bench.offer(pack, **claims)
        assert not bench.answer.fatal
        bench.restart()
    assert len(bench.started) == 1
    assert outside == {
        p: c for p, c in contents(bench.folder).items() if bench.state not in p.parents
    }
    assert len([*bench.state.rglob("*.flare")]) == 2
    sent = bench.sent
    assert (bench.offer(good), bench.sent) == ("", sent)
    assert bench.offer(signed(bench.new_key, serial=6)) == ""


def test_an_honest_offer_of_a_pack_that_will_be_refused_costs_no_download(bench):
    assert bench.offer(signed(bench.key, serial=5)) == ""
    bench.sent = 0
    assert "does not trust" in bench.offer(signed(bench.key, serial=6), key=bytes(32))
    bench.restart(stay=False)
    assert "no newer" in bench.offer(signed(bench.key, serial=4), serial=4)
    assert bench.answer.fatal and not bench.sent


def test_a_kept_pack_stops_running_when_its_key_is_no_longer_trusted(bench):
    assert bench.offer(pack := signed(bench.key)) == ""
    bench.trust = bench.trust[1:]
    bench.restart()
    assert "does not trust" in bench.offer(pack)


def test_a_task_that_keeps_dying_is_given_up_for_an_hour(bench):
    pack, bench.deaths = signed(bench.key), 1
    assert bench.offer(pack) == ""
    for _ in range(2):
        assert bench.offer(pack) == ""
        bench.deaths = 1
        assert "exited with 3" in bench.request(train=wire.Train()).failure.text
        assert not bench.answer.fatal
        assert bench.request(train=wire.Train()).HasField("lost")
    assert "ended 3 times" in bench.offer(pack)
    assert len(bench.started) == 3
    bench.now += supervisor.FORGET_SECONDS
    assert bench.offer(pack) == ""


def test_a_kill_between_any_two_lines_of_a_change_of_task_is_outlived(bench):
    old, new = signed(bench.key, [("gone.py", "")]), signed(bench.key, NOISE, serial=2)
    assert bench.offer(old) == ""
    moments = []

    def watch(frame, event, argument):
        if not any(part in frame.f_code.co_filename for part in ("flare_c", "shutil")):
            return None
        if (now := contents(bench.state)) not in moments:
            moments.append(now)
        return watch

    sys.settrace(watch)
    try:
        assert bench.offer(new) == ""
    finally:
        sys.settrace(None)
    assert len(moments) > 15
    # A power cut may also leave a file that was being written short, or filled with zeros.
    damages = (lambda data: data, lambda data: data[: len(data) // 2], lambda d: bytes(len(d)))
    for moment, damage in ((m, d) for m in moments for d in damages):
        shutil.rmtree(bench.state)
        for path, data in sorted(moment.items()):
            path.parent.mkdir(parents=True, exist_ok=True)
            if data is not False:
                path.write_bytes(data if path.name in ("newest.json", "brief") else damage(data))
        bench.restart()
        assert bench.offer(new) == ""
        assert bench.started[-1] == {"task.py": b"pass", **dict(NOISE)}
        assert "no newer" in bench.offer(old)


@pytest.mark.parametrize(
    ("toml", "flags", "keys"),
    [('"a"', "", "a"), ('["a", "b"]', "", "ab"), ('"a"', "--trust b --trust c", "bc")],
)
def test_keys_come_from_flags_or_else_from_the_file(tmp_path, monkeypatch, toml, flags, keys):
    given = []
    monkeypatch.setattr(cli, "stop_on_signals", threading.Event)
    monkeypatch.setattr(main, "run_device", lambda options, stop: given.extend(options.trust))
    (config := tmp_path / "device.toml").write_text(f"trust = {toml}")
    CliRunner().invoke(cli.app, ["--config", str(config), *flags.split()])
    assert [*map(str, given)] == [*keys]


def test_the_supervisor_loads_no_torch():
    modules = "flare_client.cli, flare_client.main, flare_client.packs.supervisor"
    code = f"import sys, {modules}; sys.exit(bool({{'torch', 'numpy'}} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_under_privacy_the_supervisor_passes_on_no_error_of_the_task(bench, monkeypatch):
    def fail(frame, give_up):
        raise FlareError("patient 17")

    bench.ask = fail
    monkeypatch.setattr(supervisor, "Worker", lambda options, task: bench)
    for settings, told in (("{}", True), ('{"epsilon": 3}', False)):
        reply = bench.request(brief=wire.Brief(run=settings.encode(), settings=settings))
        assert reply.failure.text and ("patient 17" in reply.failure.text) == told
