"""Each baseline on a case small enough to work out from its definition.

Device i minimises ½‖w − t_i‖² from w = 0 at rate ½, so a step moves w by ½(t_i − w). At density 0
it sends one entry.
"""

import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from flare_common.errors import FlareError
from flare_common.settings import Settings
from flare_common.task import Task
from flare_lab.simulation import simulate

T0, T1 = [8.0, 6.0, 0.0], [0.0, -3.0, 4.0]


def half_squared_distance(model, targets):
    return (model["w"] - targets).square().sum(1).mean() / 2


@pytest.fixture
def trained(tmp_path):
    """The global weights after a run in which device i holds the examples `held[i]`."""

    def run(algorithm, rounds, held=([T0], [T1]), loss=half_squared_distance, **settings):
        task = Task(
            model=lambda site: nn.ParameterDict({"w": torch.zeros(len(held[0][0]))}),
            train_data=lambda site: list(torch.tensor(held[site.index])),
            loss=loss,
        )
        values = {"steps": 1, "lr": 0.5, "density": 0} | settings
        simulate(task, tmp_path, Settings(algorithm=algorithm, rounds=rounds, **values), len(held))
        return load_file(tmp_path / "model.safetensors")["w"].tolist()

    return run


def test_fedavg_moves_by_the_mean_change(trained):
    # Each round closes half of the gap to the mean target, (4, 1.5, 2).
    assert trained("fedavg", 2) == [3, 1.125, 1.5]


def test_fedavg_weighs_a_device_by_its_examples(trained):
    # ⅓ · (4, 3, 0) + ⅔ · (0, −1.5, 2)
    assert trained("fedavg", 1, held=([T0] * 2, [T1] * 4)) == pytest.approx([4 / 3, 0, 4 / 3])


def test_ec_sends_later_what_it_held_back(trained):
    # a0 = (4, 3, 0) sends the 4, and a1 = (0, −1.5, 2) the 2.
    assert trained("ec", 1) == [2, 0, 1]
    # a0 = (0, 3, 0) + (3, 3, −0.5) sends the 6, and a1 = (0, −1.5, 0) + (−1, −1.5, 1.5) the −3.
    assert trained("ec", 2) == [2, 1.5, 1]


def test_flare_paper_pulls_the_masked_weights(trained):
    # Round 1 leaves g = (4, 0, 0) and a = (0, 3, 0), so only the middle weight is masked. In round
    # 2, τ = 2 / 2² adds −½ to its gradient: it moves by 3¼, and a sends 6¼ where ec would send 6.
    assert trained("flare-paper", 2, held=([T0],), tau=2, tau_decay=2) == [4, 6.25, 0]


def test_fedprox_holds_the_weights_near_the_global_ones(trained):
    # The first step reaches t/2. The second has gradient −t/2 + μ · t/2 and reaches ⅝ t, not ¾ t.
    assert trained("fedprox", 1, steps=2, mu=0.5) == [2.5, 0, 1.25]


def test_ef21_applies_the_mean_estimate_every_round(trained):
    # h0 = (4, 0, 0) and h1 = (0, 0, 2).
    assert trained("ef21", 1) == [2, 0, 1]
    # change − h is (−1, 3, −0.5) and (−1, −1.5, −0.5), so h0 = (4, 3, 0) and h1 = (0, −1.5, 2).
    assert trained("ef21", 2) == [2 + 2, 0 + 0.75, 1 + 1]


def test_ffl_sends_more_and_steps_less_as_the_loss_falls(trained):
    def falling_loss(model, targets):
        """Its gradient is always −t. Its value is 8 in round 1, and 1 after that."""
        slope = -(model["w"] * targets).sum(1).mean()
        return slope - slope.detach() + (8 if model["w"][0] < 16 else 1)

    case = {"held": ([[8.0, 7, 6, 5, 4, 3, 2, 1]],), "loss": falling_loss}
    settings = {"lr": 1, "steps": 2, "density": 1 / 8}
    # Two rounds of two steps and two entries leave a = (16, 14, 0, 0, 16, 12, 8, 4).
    assert trained("ffl", 2, **case, **settings) == [16, 14, 24, 20, 0, 0, 0, 0]
    # L/L₀ = ⅛ halves the steps and doubles the density: a + t sends 24, 21 and 20.
    assert trained("ffl", 3, **case, **settings) == [40, 35, 24, 20, 20, 0, 0, 0]


USERS_MODULE = """
from dataclasses import replace

from flare_common.algorithms import BUILT_IN
from flare_common.algorithms.baselines import Mean


class Sum(Mean):
    def aggregate(self, updates, server):
        return super().aggregate([replace(u, scale=len(updates)) for u in updates], server)


SUMMED = replace(BUILT_IN["ec"], aggregator=Sum)
"""


@pytest.fixture
def users_package(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("site-packages")
    (folder / "my_ideas.py").write_text(USERS_MODULE)
    (info := folder / "my_ideas-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-ideas\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[flare.algorithms]\nsummed = my_ideas:SUMMED\nhalf-made = my_ideas:Sum\n"
    )
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("my_ideas", None)


def test_an_algorithm_comes_from_a_users_package(trained, users_package):
    assert trained("summed", 1) == [4, 0, 2]


def test_an_entry_point_must_name_an_algorithm(trained, users_package):
    with pytest.raises(FlareError, match="half-made must name"):
        trained("half-made", 1)
