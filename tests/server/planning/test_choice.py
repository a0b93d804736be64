from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flare_common.console.config import combine
from flare_common.errors import FlareError
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.protocol import carrier
from flare_common.settings import Settings
from flare_server.planning.choice import Needs, choose


def chosen(weights=600_000, statistics=0, download=0, validates=False, **settings):
    tensors = [TensorSpec("weight", (weights,), "float32", Role.TRAINED)]
    if statistics:
        tensors.append(TensorSpec("running_mean", (statistics,), "float32", Role.STATISTIC))
    return choose(combine(Settings, settings), Layout(tensors), Needs(download, validates))


@given(
    st.integers(300_000, 200_000_000),
    st.integers(10_000, 20_000_000),
    st.integers(0, 20_000),
    st.floats(0, 0.5),
    st.booleans(),
)
def test_a_month_fits_the_plan_and_uses_most_of_it(plan, weights, statistics, share, validates):
    choice = chosen(weights, statistics, int(share * plan), validates, plan=f"{plan}B")
    overhead = carrier.dearest_overhead(float("inf"))
    assert 0.8 * plan < choice.month(overhead) < 0.95 * plan
    assert choice.cost.evaluation <= 0.1 * choice.cost.total(overhead)


def test_a_larger_plan_has_rounds_no_rarer_and_no_thinner():
    choices = [chosen(plan=f"{round(10 ** (5 + step / 8))}B").settings for step in range(40)]
    paces, uplinks = [s.every for s in choices], [s.uplink for s in choices]
    assert all(later <= 1.01 * earlier for earlier, later in pairwise(paces))
    assert uplinks == sorted(uplinks)


@pytest.mark.parametrize(
    "own",
    [{"uplink": "300B"}, {"downlink": "9kB"}, {"every": "2h"}, {"steps": 4}, {"eval_every": 7}],
)
def test_what_the_user_sets_is_kept_and_the_rest_fits(own):
    choice = chosen(statistics=1000, plan="5 mb", **own)
    (key,) = own
    assert getattr(choice.settings, key) == getattr(Settings(**own), key)
    assert 4e6 < choice.month(carrier.dearest_overhead(choice.settings.every)) < 4.75e6
    assert (choice.settings.most_epochs is None) == (key == "steps")


def test_a_pace_that_only_a_cheap_path_affords_is_said_to_be_so():
    assert "will sit out rounds" in chosen(plan="5MB", every="12m").describe()[-1]


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"plan": "2MB", "download": 2_328_104}, r"2.52 MB to join \+ 4 rounds .* = 2.53 MB"),
        ({"plan": "5MB", "every": "1m"}, r"43,200 rounds .* a longer --every"),
        ({"plan": "5MB", "algorithm": "fedavg"}, "smaller budgets"),
        ({"plan": "10kB"}, "the smallest plan is 50kB"),
    ],
)
def test_too_small_a_plan_is_refused_with_the_sum(given, text):
    with pytest.raises(FlareError, match=text):
        chosen(**given)


def test_a_pace_alone_changes_the_work_and_no_bytes():
    plain, paced = chosen().settings, chosen(every="30m").settings
    assert (plain.steps, plain.most_epochs, plain.train_for) == (4, None, None)
    assert (paced.steps, paced.train_for) == (32, 200)
    assert (paced.uplink, paced.downlink, paced.eval_every) == (plain.uplink, plain.downlink, None)
    assert chosen(every="30m", deadline="30s").settings.train_for == 20
