import pytest

from flare_common.protocol import carrier
from flare_server.planning.costs import Means, RoundCost, pace_for

COST = RoundCost(1000, 2000)
USUAL = Means(carrier.daily_bytes(5_000_000), carrier.HELD)
DEAR = USUAL._replace(overhead=carrier.dearest_overhead(3600))
IN_DEBT = DEAR._replace(daily=0.5 * USUAL.daily)


def test_one_device_on_a_dear_path_takes_part_in_every_round():
    every = pace_for([USUAL] * 99 + [DEAR], COST)
    assert every == pytest.approx(DEAR.seconds_for(COST), abs=1)
    assert DEAR.rounds_apart(COST, every) == 1


def test_a_small_fleet_slows_until_a_device_in_debt_affords_every_third_round():
    every = pace_for([USUAL] * 4 + [IN_DEBT], COST)
    assert IN_DEBT.rounds_apart(COST, every) == 3
    assert every < IN_DEBT.seconds_for(COST) * 0.7


@pytest.mark.parametrize("fleet", [[USUAL] * 99 + [IN_DEBT], [USUAL, USUAL, Means(1, 10**6)]])
def test_a_rare_or_hopeless_device_slows_nobody(fleet):
    assert pace_for(fleet, COST) == pace_for([USUAL], COST)
