from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector

from flare_client.training.data import draw_batches
from flare_common import codec
from flare_common.algorithms import BUILT_IN
from flare_common.algorithms.base import LocalRound
from flare_common.algorithms.baselines import add
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.model.selection import CACHE_CHUNK, GROUP, add_difference, group_maxima, largest
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from rigs.plain_flare import plain_round
from rigs.rig import Rig


def trained(folder, task=None, **settings):
    with Rig(folder, task=task) as rig:
        return rig.serve(**settings).until().run.model.replica.values


@pytest.mark.parametrize(("density", "pull_steps"), [(1e-5, 1), (0.05, 2), (0.3, 3)])
def test_flare_paper_is_the_papers_four_steps(rig, density, pull_steps):
    def momentum(model, site=None):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    task = replace(rig.task, optimizer=momentum)
    settings = {"density": density, "tau": 0.1, "tau_decay": 1.1, "pull_steps": pull_steps}
    ours = trained(rig.folder / "ours", task, algorithm="flare-paper", rounds=8, **settings)

    model = task.seeded_model(Site(), 0)
    residuals = [[torch.zeros_like(p) for p in model.parameters()] for _ in range(3)]
    data = [task.train_data(Site(index=index)) for index in range(3)]
    for k in range(1, 9):
        batches = [[d[b] for b in draw_batches(200, 32, 4, (0, i, k))] for i, d in enumerate(data)]
        paper = {"R": density, "tau": 0.1, "c": 1.1, "p": pull_steps}
        plain_round(model, residuals, batches, task.loss, momentum, k, **paper)
    plain = parameters_to_vector(model.parameters())
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-6)
    without = trained(rig.folder / "ec", task, algorithm="ec", rounds=8, **settings)
    assert (without - plain).abs().max() > 1e-3


def test_with_no_pull_flare_paper_is_error_correction(tmp_path):
    ec = trained(tmp_path / "a", algorithm="ec", rounds=8, density=0.02)
    assert ec.equal(trained(tmp_path / "b", algorithm="flare-paper", rounds=8, density=0.02, tau=0))


@pytest.mark.parametrize("algorithm", ["flare-paper", "ec"])
def test_sending_everything_is_fedavg(algorithm, tmp_path):
    everything = trained(tmp_path / "a", algorithm=algorithm, rounds=8, density=1)
    dense = trained(tmp_path / "b", algorithm="fedavg", rounds=8)
    torch.testing.assert_close(everything, dense, rtol=0, atol=1e-6)


@given(
    algorithm=st.sampled_from(["flare", "ec"]),
    sizes=st.lists(st.integers(1, 900), min_size=1, max_size=4),
    uplink=st.integers(16, 2000),
    counted=st.lists(st.booleans(), min_size=1, max_size=8),
    seed=st.integers(0, 2**31),
)
def test_sent_plus_residual_is_the_sum_of_the_changes(algorithm, sizes, uplink, counted, seed):
    layout = Layout(TensorSpec(str(i), (n,), "float32", Role.TRAINED) for i, n in enumerate(sizes))
    settings = TrainingSettings(uplink=f"{uplink}B").for_model(layout.size, len(sizes))
    compressor = BUILT_IN[algorithm].compressor(layout, settings)
    compressor.decay = 1.0
    generator = torch.Generator().manual_seed(seed)
    g, a, sent, changes = torch.zeros(4, layout.size)
    for k, counts in enumerate(counted, start=1):
        w = torch.randn(layout.size, generator=generator)
        changes += w
        local = LocalRound(k, w, g, a, 1, [], layout, settings)
        payload = compressor.sparsify(local, compressor.accumulate(local, {}), {})
        assert len(payload) <= compressor.limit
        update = codec.decode(payload, layout.size)
        add(sent, update) if counts else compressor.take_back(a, update)
    torch.testing.assert_close(sent + a, changes, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("uplink", "downlink"), [(16, 16), (40, 100), (5000, 20)])
def test_flare_keeps_to_both_caps(rig, uplink, downlink):
    rig.serve(rounds=10, uplink=f"{uplink}B", downlink=f"{downlink}B").until()
    assert 0 < max(line["up_bytes"] for line in rig.records()) <= 3 * uplink
    assert (
        0 < max(len(delta) for _, request in rig.requests for delta in request.deltas) <= downlink
    )


@given(
    size=st.sampled_from([1, GROUP - 1, GROUP, 5 * GROUP + 3, CACHE_CHUNK + 700]),
    count=st.integers(1, 2000),
    levels=st.sampled_from([1, 3, 10**6]),
    seed=st.integers(0, 2**31),
)
def test_selection_is_exact_with_ties_zeros_and_weights(size, count, levels, seed):
    draw = np.random.default_rng(seed)
    w, g, a = torch.from_numpy(draw.integers(-levels, levels + 1, (3, size)).astype(np.float32))
    values = (0.5 * a + (w - g)).numpy()
    sums = torch.empty(-(-size // GROUP))
    maxima = add_difference(a, 0.5, w, g, sums)
    assert np.array_equal(maxima, group_maxima(a))
    assert np.allclose(sums, np.add.reduceat(np.abs(values), np.arange(0, size, GROUP)))
    assert np.array_equal(a.numpy(), values)
    weights = draw.choice(np.float32([0, 0.25, 1, 8]), len(maxima))
    merits = np.abs(values) * np.repeat(weights, GROUP)[:size]
    indices, found = largest(a, maxima, count, weights)
    expected = np.sort(merits)[::-1][:count]
    assert np.array_equal(merits[indices], expected[expected > 0])
    assert np.array_equal(values[indices], found)
    assert len(set(indices)) == len(indices)


@pytest.mark.parametrize("algorithm", BUILT_IN)
def test_a_late_round_is_like_any_other(rig, algorithm):
    rig.serve(algorithm=algorithm).until(2)
    run = rig.devices[0].run
    run.replica.round = 10**7
    compressor = run.algorithm.compressor(run.layout, run.settings)
    update = run.next_update(compressor)
    assert len(codec.decode(update.payload, run.layout.size))
