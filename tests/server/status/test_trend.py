import random

import pytest

from flare_server.status.history import TRAIN_LOSS, Curve, Point
from flare_server.status.trend import trend


def curve(values):
    first, *rest = (Point(round, 0, 0, value) for round, value in enumerate(values))
    made = Curve(first)
    for point in rest:
        made.add(point)
    return made


@pytest.mark.parametrize(
    ("series", "verdict"),
    [
        ({}, "too early to tell"),
        ({"accuracy": [0.1, 0.5], TRAIN_LOSS: [2, 1]}, "too early to tell"),
        ({"accuracy": [0.1, 0.3, 0.5]}, "improving"),
        ({"accuracy": [0.1], TRAIN_LOSS: range(20, 0, -1)}, "improving"),
        ({"loss": [-1, -2, -3, -4]}, "improving"),
        ({"accuracy": [0.2, 0.8, 0.9, 0.9, 0.9, 0.901, 0.9, 0.9]}, "levelled off"),
        ({"accuracy": [1, 1, 1], TRAIN_LOSS: [2, 1, 0.5, *[0.1] * 9]}, "levelled off"),
        ({"accuracy": [0.1, 0.1, 0.1], TRAIN_LOSS: [2.3] * 20}, "not improving"),
        ({"loss": [2, 1, 0.5, 0.4, 0.5, 0.7, 0.9, 1.2]}, "getting worse"),
        ({"accuracy": [0.10, 0.12, 0.15], "loss": [2.303, 2.3, 2.296]}, "not improving"),
        ({"accuracy": [0.10, 0.11, 0.12], TRAIN_LOSS: [2.303] * 9 + [2.296]}, "not improving"),
        ({"accuracy": [0.40, 0.45, 0.45]}, "levelled off"),
        ({"accuracy": [0.40, 0.44, 0.41, 0.45, 0.42, 0.45]}, "levelled off"),
        ({"accuracy": [0.40, 0.41, 0.45]}, "improving"),
        ({"accuracy": [1, 1, 1], TRAIN_LOSS: [1, 0.3, *[0.01, 0.02] * 99]}, "levelled off"),
        ({"accuracy (partial)": [0.1, 0.5, 0.9]}, "too early to tell"),
    ],
)
def test_verdicts(series, verdict):
    assert trend({name: curve(values) for name, values in series.items()}) == verdict


@pytest.mark.parametrize(("best", "verdict"), [("dice", "improving"), ("-dice", "getting worse")])
def test_the_metric_that_ranks_the_models_leads(best, verdict):
    assert trend({"dice": curve([0.2, 0.4, 0.6])}, best) == verdict


def test_noise_is_seldom_taken_for_a_trend_and_seldom_hides_one():
    draw = random.Random(0)

    def verdicts(slope):
        runs = ([2 - slope * n + draw.gauss(0, 0.1) for n in range(40)] for _ in range(100))
        return [trend({"loss": curve(values)}) for values in runs]

    assert verdicts(0).count("not improving") >= 90
    assert verdicts(0.03).count("improving") >= 90
