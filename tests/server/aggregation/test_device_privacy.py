"""`privacy_unit=device`: the server's clip and noise, and its books."""

import dp_accounting
import numpy as np
import pytest

from flare_common.errors import FlareError
from flare_common.model.entries import Entries
from flare_server.aggregation import influence
from flare_server.aggregation.device_privacy import noised_mean
from flare_server.aggregation.influence import Contribution
from rigs.privacy import drowned, epsilon_by, repeatable_secrets, watching_opacus
from rigs.rig import Rig

TERMS = {"epsilon": 8, "privacy_unit": "device", "rounds": 6}


def update(indices, value, examples=1):
    entries = Entries(np.array(indices), np.full(len(indices), value, np.float32))
    return Contribution(
        1, b"", examples, 0, 0, 0, None, entries, *influence.norms([entries.values])
    )


def test_a_device_moves_the_sum_by_at_most_the_clip_and_noise_reaches_every_weight():
    fleet = [update([1, 2], 0.1), update([2, 3, 4, 5], 1e9, examples=10**9)]
    exact = noised_mean(fleet, 20_000, 0.5, 0).entries.values
    np.testing.assert_allclose(2 * exact[:7], [0, 0.1, 0.35, 0.25, 0.25, 0.25, 0], rtol=1e-6)
    with repeatable_secrets(0):
        noise = 2 * (noised_mean(fleet, 20_000, 0.5, 3).entries.values - exact)
    assert noise.all() and 3 * 0.5 <= noise.std() <= 1.04 * 3 * 0.5


def test_the_clip_finds_the_median_norm():
    fleet, clip = [update([0], 40 + at / 10) for at in range(201)], 0.1
    with repeatable_secrets(0):
        for _ in range(40):
            clip = noised_mean(fleet, 1, clip, 1).clip
    assert 30 < clip < 80


@pytest.mark.parametrize("algorithm", ["flare", "fedavg"])
def test_the_model_knows_only_noised_sums_even_after_a_resume(algorithm, tmp_path):
    def model(name, lr, kill):
        terms = TERMS | {"lr": lr, "algorithm": algorithm}
        with repeatable_secrets(0), drowned(), Rig(tmp_path / name) as rig:
            rig.serve(**terms).until(3)
            return (rig.serve(**terms) if kill else rig).until().run.model.replica.values

    assert model("one", 0.1, kill=False).equal(model("other", 0.5, kill=True))


def test_its_epsilon_is_dp_accountings_and_more_rounds_need_more_of_it(rig):
    with watching_opacus() as draws:
        rig.serve(**TERMS).until(2)
        rig.serve(**TERMS).until()
        with pytest.raises(FlareError, match="Raise --epsilon"):
            rig.serve(**TERMS | {"rounds": 9})
        lines = rig.serve(**TERMS | {"rounds": 9, "epsilon": 10}).until().records()
    theirs = epsilon_by(dp_accounting.rdp.RdpAccountant(), draws)
    assert len(draws) == 9 and lines[5]["epsilon"] <= 8
    assert theirs <= lines[-1]["epsilon"] <= min(10, 1.03 * theirs)
