import pytest

from flare_server.storage.ranking import Ranking, Scored


def best_of(*evaluations, name="accuracy", server=False):
    scored = [
        Scored(
            round,
            {name: value} | ({"validation_loss": 1} if server else {}),
            {"devices": devices, "of": fleet, "examples": devices},
        )
        for round, (value, devices, fleet) in enumerate(evaluations)
    ]
    return (best := Ranking(scored, ()).best) and best.round


@pytest.mark.parametrize(
    ("evaluations", "best"),
    [
        ([(0.8, 3, 3), (0.96, 1, 3), (0.7, 3, 3)], 0),
        ([(0.1, 20, 20), (0.96, 19, 20)], 0),
        ([(0.96, 1, 1), (0.7, 3, 3)], 1),
        ([(0.96, 1, 3), (0.7, 2, 3)], 1),
        ([(0.1, 1000, 1000), (0.9, 990, 1000), (0.99, 500, 1000)], 1),
        ([(0.5, 3, 3), (None, 3, 3)], 0),
        ([(None, 3, 3)], None),
    ],
)
def test_a_partial_figure_does_not_outrank_a_full_one(evaluations, best):
    assert best_of(*evaluations) == best


def test_absent_devices_do_not_make_the_servers_own_figure_partial():
    assert best_of((0.5, 3, 3), (0.9, 1, 3), server=True) == 1


def test_a_lower_loss_is_better_and_a_mean_of_batches_still_ranks():
    assert best_of((2, 1, 1), (1, 1, 1), (3, 1, 1), name="loss") == 1
    assert best_of((0.9, 1, 1), (0.1, 1, 1), name="accuracy_batch_mean") == 0
