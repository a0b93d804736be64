"""A run under a plan or a pace, on the rig's clock."""

import logging
from dataclasses import replace
from itertools import pairwise

import pytest
from torch import nn

from flare_common.protocol import carrier
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.status.prometheus import exposition
from flare_server.status.reading import RunReader
from flare_server.status.text import as_text
from rigs import tiny_task
from rigs.rig import Rig

PLAN = {"plan": "5MB", "steps": 1}
STEADY = round(carrier.daily_bytes(5_000_000))


def reporting(rig, **by_node):
    """Devices say that they can afford the steady rate on a cheap path, but for those named."""

    def tamper(node, reply):
        usual = {"spent": 1_000_000 * (node + 1), "daily": STEADY, "overhead": 100}
        reply.usage.CopyFrom(wire.Usage(**usual | by_node.get(f"node{node}", {})))
        return reply

    rig.tamper = tamper


def trained_in(rig, node):
    return [r.round + 1 for to, r in rig.requests if to == node and r.HasField("train")]


def test_rounds_open_when_the_record_and_the_devices_were_told(rig, caplog):
    caplog.set_level(logging.INFO)
    lines = rig.serve(rounds=6, **PLAN).until().records()
    assert "For a plan of 5 MB: a round every" in caplog.text
    for line, after in pairwise(lines):
        assert after["time"] - line["time"] == pytest.approx(line["every"], abs=0.01)
        assert after["planned_seconds"] - line["planned_seconds"] == after["every"]
    rests = [r.rest for to, r in rig.requests if to == 0 and r.HasField("train")]
    assert rests[:-1] == pytest.approx([line["every"] for line in lines[:-1]], abs=1)
    days = (lines[-1]["planned_seconds"] - lines[0]["planned_seconds"]) / carrier.DAY
    month = 30 * (lines[-1]["carrier_bytes"] - lines[0]["carrier_bytes"]) / days
    assert 4_000_000 < month < 4_700_000


def test_a_restart_changes_neither_the_pace_nor_the_model(tmp_path):
    with Rig(tmp_path / "a") as whole, Rig(tmp_path / "b") as cut:
        whole.serve(rounds=5, plan="5MB").until()
        cut.serve(rounds=5, plan="5MB").until(2).serve(rounds=5, plan="5MB").until()
        keys = "every", "planned_seconds", "carrier_bytes", "train_loss", "changed"
        assert [[line.get(key) for key in keys] for line in whole.records()] == [
            [line.get(key) for key in keys] for line in cut.records()
        ]


def test_the_pace_follows_the_dearest_of_like_devices(rig):
    reporting(rig, node2={"overhead": 900})
    lines = rig.serve(rounds=4, **PLAN).until().records()
    cost = carrier.message(lines[2]["up_bytes"] // 3) + carrier.message(lines[3]["down_bytes"] // 3)
    assert lines[3]["every"] == pytest.approx(carrier.DAY * (cost + 900) / STEADY, rel=0.05)
    assert all(line["devices"] == 3 for line in lines)


def test_a_download_that_all_have_paid_for_slows_the_pace(rig):
    reporting(rig)
    before = rig.serve(rounds=6, **PLAN).until(3).run.record["every"]
    reporting(rig, **{f"node{node}": {"daily": STEADY // 2} for node in range(3)})
    assert rig.until().records()[-1]["every"] == pytest.approx(2 * before, rel=0.1)


def test_one_device_that_cannot_afford_the_pace_sits_out_and_holds_nobody_up(rig):
    reporting(rig, node2={"overhead": 5000})
    rig.serve(rounds=18, **PLAN).until(9)
    rig.run.save()
    status = RunReader(rig.run.folder).read(rig.now)
    lines = rig.until().records()
    rounds = trained_in(rig, 2)
    assert trained_in(rig, 0) == [*range(1, 19)]
    assert 3 <= len(rounds) < 9
    assert all(later - earlier == 3 for earlier, later in pairwise(rounds[1:]))
    assert max(line["seconds"] for line in lines) < 1
    assert rig.holds_the_model(2)
    assert [d["plan_share"] for d in status["devices"]] == [0.2, 0.4, 0.6]
    assert "3 MB of 5 MB" in as_text(status)
    assert "2 MB (40%)" in as_text(status)
    assert b'flare_device_plan_used_bytes{device="device-1",id="2"} 2e+06' in exposition(status)


def test_a_set_pace_is_kept_even_if_no_device_can_afford_it(rig):
    reporting(rig, **{f"node{node}": {"daily": STEADY // 3} for node in range(3)})
    lines = rig.serve(rounds=5, every="1h", **PLAN).until().records()
    assert {line["every"] for line in lines} == {3600}
    assert lines[-1]["time"] - lines[-2]["time"] >= 2 * 3600


def test_devices_rest_after_measuring_buffers(tmp_path):
    def model(site):
        return nn.Sequential(nn.BatchNorm1d(tiny_task.FEATURES), tiny_task.model(site))

    with Rig(tmp_path) as rig:
        rig.task = replace(rig.task, model=model)
        for node in range(3):
            rig.boot(node)
        lines = rig.serve(rounds=3, eval_every=1, **PLAN).until().records()
        rests = [r.rest for to, r in rig.requests if to == 0 and r.rest]
        assert rests == pytest.approx([line["every"] for line in lines[:2]], abs=2)
        assert rig.run.journal.facts.schedule.evaluation_bytes > 0


@pytest.mark.parametrize(("settings", "rests"), [(PLAN, True), ({"every": "1h"}, False)])
def test_a_device_that_joins_between_rounds_is_told_to_rest_under_a_plan(rig, settings, rests):
    rig.serve(nodes=[0, 1], min_devices=2, rounds=3, **settings).until(1)
    rig.connect(2)
    rig.until(2)
    told = [r.rest for to, r in rig.requests if to == 2 and not r.HasField("train")]
    assert (max(told) > 1000) == rests


def test_a_long_wait_for_the_first_round_is_spent_resting(rig):
    rig.serve(nodes=[0, 1], rounds=1, **PLAN).until(lambda: rig.now > 2 * carrier.DAY)
    assert sum(r.rest for to, r in rig.requests if to == 0) > 1.5 * carrier.DAY
    back_at = rig.server.poller.sessions.rests_end
    rig.connect(2)
    (line,) = rig.until().records()
    assert (line["devices"], line["time"]) == (3, pytest.approx(back_at))
