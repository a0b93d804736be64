"""The ε that is reported, against an independent accountant and against an attack."""

import dp_accounting
import pytest
import torch

from flare_common.privacy.noise import NoisySum, secret_generator, tally_spread
from rigs.privacy import audit, epsilon_by, noise_scaled, troubled_run


@pytest.mark.parametrize("seed", [0, 7])
def test_the_reported_epsilon_is_dp_accountings_through_every_trouble(seed, tmp_path):
    """With seed 7, a backup is restored after an update was lost on its way."""
    spent = troubled_run(tmp_path, seed)
    assert len(spent.events) == 6
    theirs = epsilon_by(dp_accounting.rdp.RdpAccountant(), spent.draws)
    # A restore is charged one of these 16 rounds more.
    assert theirs <= spent.reported <= min(1.08 * theirs, spent.limit)
    assert spent.reported > 0.9 * spent.limit


def test_an_audit_of_the_frames_stays_under_epsilon_only_with_the_noise(tmp_path):
    terms = {"epsilon": 1, "rounds": 10, "privacy_batch": 100}
    claimed, bound, _ = audit(tmp_path / "on", 0, 300, 100, **terms)
    assert bound < claimed <= 1
    with noise_scaled(0):
        claimed, bound, _ = audit(tmp_path / "off", 0, 300, 100, **terms)
    assert bound > 2.5 * claimed


def test_one_contribution_moves_a_sum_and_its_tallies_by_no_more_than_the_noise_allows_for():
    def release(rows, noise, seed=0):
        total = NoisySum([torch.Size([5000]), torch.Size([2, 2])], 3, clip=0.3)
        if rows:
            total.add([torch.full((rows, 5000), 1e6), torch.full((rows, 2, 2), -1e6)])
            total.tallies += rows
        sums, tallies = total.release(noise, secret_generator(seed))
        return torch.cat([part.flatten() for part in sums]), torch.tensor(tallies)

    (moved, tallied), (noise, _) = release(1, 0), release(0, 2)
    tally_noise = torch.cat([release(0, 2, seed)[1] for seed in range(200)]).std()
    assert tally_noise == pytest.approx(tally_spread(2, 3), rel=0.1)
    in_deviations = torch.cat([moved / noise.std(), tallied / tally_spread(2, 3)])
    assert in_deviations.norm() == pytest.approx(1 / 2, rel=0.03)
