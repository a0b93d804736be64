"""A device's own part in staying within a plan."""

import json
import random

import pytest

from flare_client.link.allowance import FILE, Allowance
from flare_client.link.metering import UsageReports
from flare_client.link.responder import Answer
from flare_common.protocol import carrier
from flare_common.protocol.carrier import DAY
from flare_common.protocol.link import Timing
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.transport import Joined, Left
from rigs.link_rig import Rig, eventually

PLAN = 5_000_000


def greeting(plan):
    return wire.Request(greeting=wire.Greeting(version=2, plan=plan)).SerializeToString()


def done(frame):
    return Answer(wire.Reply(done=wire.Empty()).SerializeToString())


@pytest.mark.parametrize("seed", range(4))
def test_spending_at_the_daily_rate_keeps_every_month_within_the_plan(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(Allowance, "_write", lambda self, prepay: None)
    draw, now, spent = random.Random(seed), [0.0], []
    allowance = Allowance(tmp_path, None, uptime=lambda: now[0])
    allowance.follow(PLAN, 0)
    size = draw.uniform(0, 0.6) * PLAN  # A first download.
    while now[0] < 95 * DAY:
        allowance.spend(round(size))
        spent.append((now[0], size))
        assert not allowance.exhausted
        size = draw.uniform(10_000, 30_000)
        now[0] += DAY * size / allowance.daily
    months = [sum(s for t, s in spent if 0 <= t - day * DAY < 30 * DAY) for day in range(65)]
    assert max(months) < 0.95 * PLAN
    assert min(months[0], *months[32:]) > 0.8 * PLAN  # Those between lack the download.


def test_the_plan_outlasts_a_restart_and_the_owners_limit_wins_if_lower(tmp_path):
    Allowance(tmp_path, None).spend(1000)
    assert not (tmp_path / FILE).exists()
    Allowance(tmp_path, None).follow(PLAN, 3000)
    assert [Allowance(tmp_path, own).limit for own in (None, 10**6, 10**7)] == [PLAN, 10**6, PLAN]
    assert Allowance(tmp_path, None).spent >= 3000
    Allowance(tmp_path, None).follow(0, 0)
    assert not Allowance(tmp_path, None).limit


def test_a_plan_lowered_below_what_is_spent_does_not_lock_the_device_out(tmp_path):
    allowance = Allowance(tmp_path, None)
    allowance.follow(PLAN, 1_000_000)
    allowance.follow(50_000, 0)
    assert (allowance.exhausted, allowance.seconds_between_checks) == (True, DAY)
    assert Allowance(tmp_path, 1_000_000).seconds_between_checks == float("inf")


def test_a_count_in_the_first_format_is_kept(tmp_path):
    (tmp_path / FILE).write_text(json.dumps({"format": 1, "age": 9, "wall": 0, "days": {"0": 77}}))
    assert Allowance(tmp_path, PLAN).spent == 77


@pytest.mark.parametrize("overhead", [100, 1700])
def test_the_overhead_reported_is_what_the_messages_do_not_explain(tmp_path, overhead):
    allowance = Allowance(tmp_path, None)
    allowance.follow(PLAN, 0)
    reports, request = UsageReports(allowance), bytes(4000)
    update = wire.Reply(update=wire.Update(payload=bytes(2000))).SerializeToString()
    for _ in range(15):
        allowance.spend(overhead + carrier.carried(len(request)))
        spent, reply = allowance.spent, reports.add_to(Answer(update, rest=3600), request)
        allowance.spend(carrier.carried(len(update)))
    heard = wire.Reply.FromString(reply.frame)
    assert (len(heard.update.payload), heard.usage.spent) == (2000, spent)
    assert heard.usage.overhead == pytest.approx(overhead, abs=10)


def test_a_plan_stops_a_download_until_the_server_names_a_larger_one(tmp_path, caplog):
    with Rig(tmp_path) as rig:
        events = rig.start()
        # The reserve of this plan pays for a check in little over a day.
        _, node = rig.join(answer=done, timing=Timing(patience=0.5, day=3))
        assert wire.Reply.FromString(events.ask(node, greeting(PLAN))).HasField("done")
        rig.gateway.send([(node, bytes(2 * PLAN))])
        events.next(Left)
        eventually(lambda: "if the run gets a larger plan" in caplog.text)
        assert 0.7 * PLAN < rig.relay.total < PLAN
        events.next(Joined)
        usage = wire.Reply.FromString(events.ask(node, greeting(2 * PLAN))).usage
        assert 0.95 * PLAN < usage.spent < PLAN
        assert events.ask(node, bytes(200_000))
