"""Samples and the spreading of returns, in fleets of puppets on a clock that the test owns."""

import random
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from benchmarks.fleet_scale import Puppet, updates
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_server.rounds import candidates
from flare_server.rounds.coordinator import Coordinator
from flare_server.storage.opening import open_run
from flare_server.storage.roster import DeviceRecord
from flare_server.transport import Joined, Received
from tests.lab.small_runs import task_with


class Puppets:
    def __init__(self, run, devices):
        self.run, self.now, self.asked = run, 0.0, []
        self.server = Coordinator(run, lambda: self.now)
        payloads = list(updates(run.layout.size, 5, 16))
        self._puppets = [Puppet(payloads) for _ in range(devices)]
        self._events = [Joined(node, str(node), f"device-{node}") for node in range(devices)]

    def until(self, round):
        while self.run.round < round:
            if not self._events:
                self.now = max(self.now, self.server.wake_at)
            frames = self.server.step(self._events)
            self._events = [Received(n, self._puppets[n].reply(frame)) for n, frame in frames]
            requests = ((node, wire.Request.FromString(frame)) for node, frame in frames)
            self.asked += [(self.now, n, r) for n, r in requests if r.HasField("train")]
        return self


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:

        def serve(devices, **settings):
            settings = Settings(min_devices=devices, eval_every=1000, uplink="16B", **settings)
            opened = open_run(tmp_path / str(devices), task_with(), settings, durable=False)
            return Puppets(stack.enter_context(opened), devices)

        yield serve


@pytest.mark.parametrize(
    ("sample", "settings"),
    [(100, {}), (5, {}), (20, {"epsilon": 3, "rounds": 1000}), (20, {"every": "1m"})],
)
def test_a_round_runs_no_more_lines_in_a_larger_fleet_with_the_same_sample(serve, sample, settings):
    def lines_of_two_rounds(devices):
        fleet, lines = serve(devices, sample=sample / devices, **settings).until(3), Counter()

        def trace(frame, event, _):
            lines[event] += 1
            return trace

        sys.settrace(trace)
        try:
            fleet.until(5)
        finally:
            sys.settrace(None)
        assert fleet.run.record["devices"] == sample
        return lines["line"]

    assert lines_of_two_rounds(3200) < lines_of_two_rounds(200) + 3000


def test_a_large_paced_fleet_is_asked_evenly_and_each_when_its_own_rest_ends(serve):
    fleet = serve(1000, every="10m").until(3)
    assert fleet.run.record["devices"] == 1000
    third = [(at, node) for at, node, request in fleet.asked if request.round == 2]
    each_second = Counter(at for at, _ in third)
    assert sorted(each_second) == [*range(1200, 1210)]
    assert max(each_second.values()) < 105
    told = {node: at + request.rest for at, node, request in fleet.asked if request.round == 1}
    assert all(at == told[node] for at, node in third)


@pytest.mark.parametrize(("devices", "every"), [(90, 600), (1000, 30)])
def test_a_small_or_a_quick_fleet_is_asked_at_once(serve, devices, every):
    assert {at for at, *_ in serve(devices, every=f"{every}s").until(2).asked} == {0, every}


@pytest.mark.parametrize("singly", [0, 1000])
def test_candidates_stay_in_order_as_devices_come_go_and_are_renamed(singly, monkeypatch):
    monkeypatch.setattr(candidates, "_MOST_MOVED_SINGLY", singly)
    rng, there = random.Random(0), set()
    devices, kept = (
        [DeviceRecord(n, "") for n in range(30)],
        candidates.Candidates(there.__contains__),
    )
    for _ in range(100):
        for device in rng.choices(devices, k=6):
            device.name = rng.choice([device.name, "a", "b"])
            rng.choice([there.add, there.discard])(device)
            kept.recheck(device)
        assert [place[-1] for place in kept.in_order()] == sorted(
            there, key=lambda d: (d.name, d.id)
        )
