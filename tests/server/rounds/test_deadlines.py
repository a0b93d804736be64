import logging

import pytest

from flare_server.rounds.deadlines import SHORTEST_DEADLINE


def test_the_first_round_waits_for_min_devices(rig):
    rig.serve(nodes=[0, 1], rounds=2).until(lambda: len(rig.server.poller.sessions.ready) == 2)
    assert not any(request.HasField("train") for _, request in rig.requests)
    rig.connect(2)
    assert [line["devices"] for line in rig.until().records()] == [3, 3]


def test_a_hung_device_costs_one_deadline(rig):
    rig.serve(rounds=30).until(3)
    rig.seconds[2] = 1e8
    seconds = [line["seconds"] for line in rig.until(30).records()]
    assert sorted(seconds)[-1] == SHORTEST_DEADLINE
    assert sorted(seconds)[-2] < 1


def test_a_slow_device_that_meets_the_deadline_counts_in_every_round(rig):
    rig.seconds[2] = 3
    assert {line["devices"] for line in rig.serve(rounds=20).until().records()} == {3}


def test_a_device_that_always_misses_the_deadline_contributes_without_setting_the_pace(rig):
    rig.seconds[2] = 3
    rig.serve(rounds=200, deadline="1s").until()
    assert rig.now < 45
    assert rig.record_of(2).updates >= 7
    assert rig.holds_the_model(2)


def test_a_fleet_that_trains_for_an_hour_is_waited_for(rig):
    rig.seconds = {0: 3400, 1: 3600, 2: 5000}
    assert [line["devices"] for line in rig.serve(rounds=4).until().records()] == [3] * 4


def test_a_round_waits_for_min_updates(rig):
    rig.serve(rounds=6, min_updates=3).until(2)
    rig.seconds[2] = 500
    assert [line["devices"] for line in rig.until().records()] == [3] * 6


def test_sampling_asks_only_some_and_in_time_everyone(rig):
    rig.serve(rounds=20, sample=0.3).until()
    assert {line["devices"] for line in rig.records()} == {1}
    assert all(rig.record_of(node).updates and rig.holds_the_model(node) for node in range(3))


def test_paced_rounds_wait_for_devices_that_hung_up_between_them(rig):
    rig.serve(rounds=3, every="30m").until(1)
    assert rig.requests[-1][1].rest >= 1799
    rig.disconnect(1)
    rig.until(lambda: rig.now > 1800.25 or rig.server.poller.polls.arrivals)
    rig.connect(1)
    lines = rig.until().records()
    assert [line["devices"] for line in lines] == [3, 3, 3]
    assert round(lines[2]["time"] - lines[1]["time"]) == 1800
    assert max(line["seconds"] for line in lines) < 1


def test_a_restart_keeps_the_pace(rig):
    rig.serve(rounds=2, every="30m").until(1)
    first, second = rig.serve(rounds=2, every="30m").until().records()
    assert round(second["time"] - first["time"]) == 1800


def test_a_device_that_its_owner_holds_back_is_no_error(rig):
    rig.boot(1, objection=lambda round: "it is not charging" if round < 4 else "")
    rig.serve(rounds=5).until()
    assert [line["devices"] for line in rig.records()] == [2, 2, 2, 3, 3]
    assert (rig.record_of(1).errors, rig.record_of(1).note) == (0, "it is not charging")


def test_a_resumed_run_goes_on_without_a_device_that_never_returns(rig):
    rig.serve(rounds=6).until(3)
    assert rig.serve(nodes=[0, 1], rounds=6).until().records()[-1]["devices"] == 2


@pytest.mark.parametrize("every", ["0s", "30m"])
def test_nothing_waits_for_a_revoked_device(rig, every):
    rig.serve(rounds=4, every=every).until(2)
    rig.revoke(2)
    lines = rig.until().records()
    assert lines[-1]["devices"] == 2 and max(line["seconds"] for line in lines) < 1
    assert rig.now - lines[-1]["time"] < 1
    assert rig.record_of(2).outcome == "revoked"


def test_a_resuming_run_stops_waiting_for_a_device_that_was_revoked_meanwhile(rig):
    rig.serve(rounds=6, min_devices=2).until(3)
    rig.serve(nodes=[0, 1], rounds=6, min_devices=2).revoke(2)
    assert rig.until().now < 5
    assert rig.serve(nodes=[], rounds=6).record_of(2).outcome == "revoked"


def test_a_waiting_round_ends_its_line_with_the_devices_own_words(rig, caplog):
    caplog.set_level(logging.INFO, "flare_server")
    rig.boot(0, objection=lambda round: "is --data missing?")
    rig.serve(nodes=[0], min_devices=1).until(lambda: rig.now > 2)
    line = "Round 1 is waiting: it needs 1 update and has 0. device-0 says: is --data missing?"
    assert line in caplog.messages
