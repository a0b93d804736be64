"""The parts of `flare`, each on a case whose answer is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from flare_common import codec
from flare_common.algorithms import BUILT_IN
from flare_common.algorithms.base import LocalRound, ServerRound, WeightedUpdate
from flare_common.algorithms.flare.delta import CappedDelta
from flare_common.algorithms.flare.guides import NoteSquares, Slope, StepLimit, first_loss
from flare_common.algorithms.flare.parameters import Parameters
from flare_common.algorithms.flare.update import spread
from flare_common.codec.payload import Noted
from flare_common.model.entries import Entries
from flare_common.model.selection import GROUP
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from rigs.rig import Rig

P = Parameters()
FLARE = BUILT_IN["flare"]
SETTINGS = TrainingSettings(uplink="24B", downlink="48B")


def local_round(*shapes):
    weights = Weights(nn.ParameterList([torch.zeros(shape) for shape in shapes]))
    g, a = torch.zeros(2, weights.layout.size)
    return LocalRound(2, weights.flat, g, a, 1, weights.parameters, weights.layout, SETTINGS)


def sent(local, notes):
    compressor = FLARE.compressor(local.layout, SETTINGS)
    payload = compressor.sparsify(local, compressor.accumulate(local, notes), notes)
    return codec.decode(payload, local.layout.size)


def slope_notes(local, indices, values, *note):
    delta = (Noted if note else Entries)(np.array(indices), np.float32(values), *note)
    guide = Slope(P, replace(local, last_delta=delta))
    guide.before_step(0)
    return guide.finish()


@pytest.mark.parametrize("store", [torch.clone, torch.Tensor.to_sparse, lambda x: x.T.clone().T])
@pytest.mark.parametrize("scale", [1e-6, 1, 100])
def test_the_slope_is_the_share_of_the_gradient_that_agrees_with_the_last_delta(store, scale):
    local = local_round((2, 2), (3,), (2, 2))
    local.parameters[0].grad = store(torch.tensor([[9, -3], [9, 9.0]]) * scale)
    local.parameters[2].grad = store(torch.tensor([[9, -1], [9, 9.0]]) * scale)
    notes = slope_notes(local, [1, 5, 8], [0.1, 0.1, -0.1])
    assert notes["slope"] == pytest.approx((3 - 1) / (3 + 1))
    local.w[0] = 1
    assert sent(local, notes).note == 0.5


@pytest.mark.parametrize(
    ("direction", "stretched", "loss", "told"),
    [
        (1, 0.5, 2, -0.75),
        (1, 0.5, -2, -0.5),
        (1, 0.5, 0.01, -1),
        (1, 0, 2, -0.5),
        (1, 0.5, 0, -0.5),
        (1, 0.5, float("nan"), -0.5),
        (-1, 0.5, 2, 0.5),
    ],
)
def test_on_fitted_data_the_slope_pays_for_the_loss_added(direction, stretched, loss, told):
    assert slope_told(direction, stretched, loss, first=1e6) == told


def slope_told(direction, stretched, loss, first):
    local = local_round((3,))
    first_loss(local, first)
    local.parameters[0].grad = direction * torch.tensor([3.0, 1, 9])
    notes = slope_notes(local, [0, 1], [0.5, -0.5], stretched)
    local.w[0] = 1
    return sent(local, notes | {"start_loss": loss}).note


@pytest.mark.parametrize(
    ("first", "mean"), [(0, 0), (2, 0), (2 / P.fitted, -1 / 16), (1e6, -1 / 8)]
)
def test_devices_that_disagree_cost_no_stretch_until_their_data_is_fitted(first, mean):
    assert np.mean([slope_told(direction, 0.5, 2, first) for direction in (1, -1)]) == mean


def test_a_first_loss_is_kept_though_no_guide_saw_it():
    local = local_round((3,))
    for loss in (5.0, 2.0):
        sent(local, {"start_loss": loss})
    assert first_loss(local, 1) == 5


@pytest.mark.parametrize(
    ("slope", "size", "share"),
    [(1, 200, 1 / 2), (-1, 200, None), (None, 300, 2 / 3), (None, 10_000, 15 / 16)],
)
def test_a_delta_tells_how_much_of_it_is_stretch(slope, size, share):
    *_, delta = deltas([slope] * 5, size)
    assert getattr(delta, "note", None) == pytest.approx(share, abs=1 / 64)


@pytest.mark.parametrize("gradient", [0, float("inf"), float("nan")])
def test_an_unusable_gradient_gives_no_slope(gradient):
    local = local_round((3,))
    local.parameters[0].grad = torch.full((3,), float(gradient))
    assert not slope_notes(local, [1], [1])


def deltas(slopes, size=10_000, devices=1, magnitude=2**-16, settings=SETTINGS):
    """One device names a new coordinate in each round."""
    local = local_round((size,))
    aggregator = FLARE.aggregator(local.layout, settings)
    for k, slope in enumerate(slopes, start=1):
        entry = np.array([k]), np.float32([magnitude])
        update = WeightedUpdate(Entries(*entry) if slope is None else Noted(*entry, slope))
        others = [WeightedUpdate(codec.decode(b"", size))] * (devices - 1)
        delta = aggregator.aggregate([update, *others], ServerRound(k, local.g, devices))
        yield codec.decode(delta, size)


def gains(slopes, devices=1, magnitude=2**-16, **options):
    """The delta over the mean update."""
    for delta in deltas(slopes, devices=devices, magnitude=magnitude, **options):
        yield np.abs(delta.values).max() / magnitude * devices


@pytest.mark.parametrize(
    ("slope", "devices", "last"),
    [(None, 1, 3), (1, 1, 16), (-1, 1, 1), (None, 3, 9), (None, 20, 15), (1, 3, 48), (-1, 20, 1)],
)
def test_the_gain_follows_the_slope_between_the_mean_and_a_bound(slope, devices, last):
    *_, found = gains([slope] * 5, devices=devices)
    assert found == pytest.approx(last, rel=0.01)


def test_the_gain_halves_where_a_move_turns_back_and_recovers_where_it_goes_on():
    local, signs = local_round((10_000,)), [1, -1, 1, -1, 1, -1, -1, -1, -1, -1, -1]
    aggregator, found = CappedDelta(replace(P, turn_cost=0), local.layout, SETTINGS), []
    others = [WeightedUpdate(codec.decode(b"", 10_000))] * 4
    for k, sign in enumerate(signs, start=1):
        update = WeightedUpdate(Entries(np.array([7]), np.float32([5 * sign])))
        delta = aggregator.aggregate([update, *others], ServerRound(k, local.g, 5))
        found.append(codec.decode(delta, 10_000).values[0] * sign)
    expected = [15, 15, 15 / 2, 15 / 4, 15 / 8, 1, 1, 15 / 8, 15 / 4, 15 / 2, 15]
    assert found == pytest.approx(expected, rel=0.02)


def stretches(turning, note=(), size=3000):
    """Ten coordinates move in every round, and each round says how many of them turn back."""
    local, signs = local_round((size,)), np.ones(10, np.float32)
    aggregator = FLARE.aggregator(local.layout, TrainingSettings(uplink="1kB", downlink="1kB"))
    for k, count in enumerate(turning, start=100):
        signs[:count] *= -1
        update = (Noted if note else Entries)(np.arange(10), signs.copy(), *note)
        aggregator.aggregate([WeightedUpdate(update)], ServerRound(k, local.g, 1))
        yield aggregator.stretch[0]


@pytest.mark.parametrize("note", [(), (0.0,)])
def test_a_model_that_swings_loses_its_stretch_though_no_slope_says_so(note):
    *_, balanced = stretches([5] * 20, note)
    *_, swinging = stretches([8] * 20, note)
    assert balanced >= P.first_stretch and 1 <= swinging < 1.1


def test_where_very_few_coordinates_move_swings_take_the_stretch_below_one():
    *_, swinging = stretches([8] * 20, size=6000)
    assert swinging == pytest.approx(0.5, rel=0.05)


def test_without_slopes_the_stretch_comes_back_no_further_than_it_began():
    found = [*stretches([8] * 20 + [0] * 200)]
    assert found[19] < 1.1 and found[-1] == P.first_stretch


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
@pytest.mark.parametrize(("note", "kept"), [((), 0.6), ((0.5,), 1)])
def test_a_residual_gives_way_to_a_move_against_it_unless_that_was_stretched(unit, note, kept):
    a = unit * torch.tensor([1.0, 1, -1, -1, 1])
    delta = (Noted if note else Entries)(np.arange(4), unit * np.float32([9, -9, 9, -9]), *note)
    FLARE.compressor(local_round((5,)).layout, SETTINGS).see_delta(a, delta)
    assert (a / unit).tolist() == pytest.approx([1, kept, -kept, -1, 1])


def test_one_steep_slope_does_not_send_the_stretch_far():
    assert [*gains([None, 1])] == pytest.approx([3, 15], rel=0.05)


def test_the_more_of_the_model_is_sent_the_less_it_is_stretched():
    assert [*gains([1] * 3, size=200)] == pytest.approx([2] * 3, rel=0.01)


def test_a_large_delta_is_not_stretched_for_a_slope_that_its_noise_hides():
    large = TrainingSettings(uplink="100kB", downlink="200kB")
    *_, found = gains([-0.01] * 30, size=1_000_000, settings=large)
    assert found <= P.first_stretch


@pytest.mark.parametrize("unit", [2**-40, 2**40])
def test_the_gain_has_no_unit(unit):
    slopes = [1, 0.5, -0.5, 0.1] * 10
    assert [*gains(slopes, magnitude=unit)] == pytest.approx([*gains(slopes)], rel=1e-3)


def test_the_stretch_leaves_its_bound_as_soon_as_it_overshoots():
    *_, before, after = gains([1] * 40 + [-1])
    assert after < 0.8 * before


def test_the_largest_updates_leave_the_server_finite():
    assert np.isfinite([*gains([1] * 5, magnitude=3e38)]).all()


def test_with_room_for_every_weight_it_is_fedavg(rig):
    def moved(algorithm):
        with Rig(rig.folder / algorithm) as own:
            run = own.serve(algorithm=algorithm, rounds=20, lr=0.02, uplink="100kB").until().run
            return run.model.replica.values - first

    first = Weights(rig.task.seeded_model(Site(), 0)).flat
    dense = moved("fedavg")
    assert (moved("flare") - dense).norm() < 0.02 * dense.norm()


def test_a_loss_that_hovers_around_zero_does_not_hold_the_steps_back(rig):
    def surrogate(model, batch):  # As a policy gradient's, whose value says nothing.
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        return loss - loss.detach() + 1e-8 * batch[0][0, 0]

    def moved(algorithm):
        with Rig(rig.folder / algorithm, task=replace(rig.task, loss=surrogate)) as own:
            run = own.serve(algorithm=algorithm, rounds=20, lr=0.02, uplink="100kB").until().run
            return (run.model.replica.values - first).norm().item()

    first = Weights(rig.task.seeded_model(Site(), 0)).flat
    assert moved("flare") == pytest.approx(moved("fedavg"), rel=0.05)


@pytest.mark.parametrize(
    ("losses", "norm"),
    [
        ([], 9),
        ([0], 9),
        ([1e4], 9),
        ([60], 3),
        ([60, 1], 3),
        ([1, -1, 1], 9),
        ([1, 1e4, 60], 3),
    ],
)
def test_a_long_step_may_remove_only_a_share_of_the_loss_or_of_the_first(losses, norm):
    local = local_round((1,))
    for loss in losses or [None]:  # Each in a round of its own.
        guide, local.parameters[0].grad = StepLimit(P, local), torch.tensor([9.0])
        guide.attach(torch.optim.SGD(local.parameters, lr=1), {local.parameters[0]: 0})
        if loss is not None:
            guide.see_loss(loss)
        guide.before_step(0)
    assert local.parameters[0].grad.item() == pytest.approx(norm)


@pytest.mark.parametrize(("optimiser", "fall"), [(torch.optim.SGD, 600), (torch.optim.Adam, 2e4)])
def test_a_large_gradient_is_limited_from_a_sample_unless_adam_steps_it(optimiser, fall):
    local = local_round((2000, 1000))
    [weight], guide = local.parameters, StepLimit(P, local)
    draw = torch.Generator().manual_seed(0)
    weight.grad = torch.randn(2000, 1000, generator=draw) * torch.linspace(0, 3**0.5, 2000)[:, None]
    guide.attach(optimiser([weight], lr=0.01), {weight: 0})
    guide.see_loss(4000)
    guide.before_step(0)
    assert 0.01 * weight.grad.square().sum() == pytest.approx(fall, rel=0.02)


@pytest.mark.parametrize(
    "optimiser",
    [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad],
)
def test_an_adaptive_optimiser_sends_where_the_gradient_is_steep(optimiser):
    local = local_round((30, 100), (50,))
    steep = [7, 1500, 2999]
    local.parameters[0].grad = torch.full((30, 100), 1e-3)
    local.parameters[0].grad.view(-1)[steep] = 1
    guide, optimizer = NoteSquares(P, local), optimiser(local.parameters)
    guide.attach(optimizer, {p: at for at, p in enumerate(local.parameters)})
    optimizer.step()
    step = local.w[7].item()
    local.w[steep] *= 0.5  # By magnitude alone they would now come last.
    update = sent(local, guide.finish())
    assert set(steep) < set(update.indices.tolist())
    assert 0.5 * abs(step) <= -update.values[0] <= 1.01 * abs(step)


def test_a_busy_group_weighs_less_and_untouched_ones_change_nothing():
    layout = local_round((4 * GROUP,), (3,), (100 * GROUP,)).layout
    sums = np.float32([1, 1, 1, 7] + [1, 1, 1, 7] + [0] * 97)
    weights = spread(sums, layout, P.quiet)
    assert weights[0] > 3 * weights[3]
    np.testing.assert_allclose(weights[4:8], weights[:4], rtol=1e-6)
    for scale in (1e-20, 1e30):
        np.testing.assert_allclose(
            spread(sums * np.float32(scale), layout, P.quiet), weights, rtol=1e-5
        )
    assert np.isfinite(spread(0 * sums, layout, P.quiet)).all()


def test_a_far_too_small_rate_still_learns(tmp_path):
    def final_loss(algorithm):
        with Rig(tmp_path / algorithm) as rig:
            rig.serve(algorithm=algorithm, rounds=30, lr=0.001, task={"width": 1000}).until()
            return rig.records()[-1]["metrics"]["loss"]

    assert final_loss("flare") < 0.5 * final_loss("fedavg")


def test_the_scale_of_the_loss_changes_nothing(rig):
    def trained(scale):
        task = replace(rig.task, loss=lambda model, batch: scale * rig.task.loss(model, batch))
        with Rig(rig.folder / str(scale), task=task) as scaled:
            return scaled.serve(rounds=20, lr=0.125 / scale).until().run.model.replica.values

    assert trained(1).equal(trained(128))


def test_a_regression_learns_alike_in_any_unit(rig):
    def model(site):
        layer = nn.Linear(20, 30, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    def trained(unit):
        def loss(model, batch):
            return (model(batch[0]) - unit * batch[0][:, :1]).square().mean()

        task = replace(rig.task, model=model, loss=loss, test_data=None)
        with Rig(rig.folder / str(unit), task=task) as scaled:
            return scaled.serve(rounds=30, lr=0.5).until().run.model.replica.values / unit

    for unit in (1e-6, 1, 1e6):
        assert trained(unit).view(30, 20)[:, 0].mean() == pytest.approx(1, abs=0.2)
