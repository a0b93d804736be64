import random

from flare_client.link.reconnect import Backoff, Rest, Route
from flare_common.protocol.link import TIMING

MONTH = 30 * 86_400


def attempts(cost, seconds):
    backoff, delays, waited = Backoff(), [], 0
    while waited < seconds:
        delays.append(backoff.after(cost))
        waited += delays[-1]
    return delays


def test_refused_connections_are_retried_soon_for_an_hour():
    delays = attempts(300, 3500)
    assert delays[0] < 1
    assert max(delays) <= 20
    assert len(set(delays)) == len(delays)


def test_a_month_of_failures_costs_little():
    assert len(attempts(300, MONTH)) * 300 < 2.5e6
    assert len(attempts(3000, MONTH)) * 3000 < 7e6


def test_a_path_that_has_held_is_trusted_until_it_costs_a_round():
    route = Route(TIMING)
    assert [route.plan(5), route.plan(1800)] == [Rest.BEAT, Rest.CHECK]
    route.held(1770)
    assert [route.plan(1800), route.plan(7200)] == [Rest.HOLD, Rest.CHECK]
    route.dropped(1830, Rest.HOLD)
    route.held(600)
    assert route.plan(600) is Rest.CHECK


def test_on_a_path_that_drops_the_cheaper_way_is_taken_and_holding_is_tried_again():
    route = Route(TIMING)
    route.dropped(1170, Rest.CHECK)
    assert [route.plan(1200), route.plan(1800)] == [Rest.BEAT, Rest.LEAVE]
    route.dropped(TIMING.heartbeat, Rest.BEAT)
    assert route.plan(1200) is Rest.LEAVE
    assert Rest.CHECK in [route.plan(1800) for _ in range(50)]


def test_two_closes_after_one_silence_are_a_proxys_limit():
    route = Route(TIMING)
    assert not route.closed(50.2, longest_held=0)
    assert route.heartbeat == TIMING.heartbeat
    assert route.closed(50, longest_held=0)
    assert route.heartbeat == 40
    assert [route.plan(seconds) for seconds in (5, 120, 1800)] == [Rest.BEAT] * 2 + [Rest.LEAVE]
    route.heartbeat_lost()
    route.held(60)
    assert route.heartbeat == TIMING.heartbeat


def test_restarts_and_limits_on_a_connections_age_do_not_hurry_the_heartbeat():
    rng = random.Random(0)
    for pace in (3, 30, 200):
        route = Route(TIMING)
        for _ in range(500):
            route.held(pace)
            assert not route.closed(rng.uniform(0, pace), longest_held=pace)
        assert route.heartbeat == TIMING.heartbeat


def test_a_wrong_server_is_asked_seldom():
    backoff = Backoff()
    delays = [backoff.slowly(15) for _ in range(100)]
    assert 15 <= min(delays) <= 30
    assert 900 <= min(delays[12:]) <= max(delays) <= 1800


def test_heartbeats_quicken_only_when_lost_twice_running():
    route = Route(TIMING)
    route.heartbeat_lost()
    route.held(TIMING.heartbeat)
    route.heartbeat_lost()
    assert route.heartbeat == TIMING.heartbeat
    for _ in range(20):
        route.heartbeat_lost()
    assert route.heartbeat == 30
