"""An algorithm's guides reach a task's own step, and see nothing that noise is there to hide."""

import pytest
import torch
from opacus import GradSampleModule
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

from flare_common import codec
from flare_common.algorithms import BUILT_IN
from flare_common.algorithms.flare.parameters import Parameters
from flare_common.codec.payload import Noted
from flare_common.errors import FlareError
from rigs import tiny_task
from rigs.deployment import same_weights
from rigs.rig import Rig
from tests.lab.small_runs import rehearse, task_with
from tests.lab.test_conformance import Lion, halves, in_turns, private, scaled, using
from tests.lab.test_models import dropping


def usual_step(model, batch, optimizers):
    loss = cross_entropy(model(batch[0].to(model[0].weight.dtype)), batch[1])
    loss.backward()
    optimizers[0].step()
    return loss


@pytest.mark.parametrize("algorithm", BUILT_IN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_train_step_that_does_the_usual_changes_no_bit(algorithm, dtype, tmp_path):
    parts = using(torch.optim.Adam, lr=0.01) | {
        "model": lambda site: dropping().to(dtype),
        "loss": lambda model, batch: cross_entropy(model(batch[0].to(dtype)), batch[1]),
    }
    settings = {"algorithm": algorithm, "rounds": 4, "clip": 0.5, "uplink": "80B"}
    own = rehearse(task_with(**parts, train_step=usual_step), tmp_path / "own", **settings)
    assert same_weights(own.export, rehearse(task_with(**parts), tmp_path, **settings).export)


def test_gradients_are_unscaled_before_they_are_limited(tmp_path):
    fused = using(torch.optim.SGD, lr=0.1, fused=True)
    own, plain = (
        rehearse(task_with(**fused, train_step=step), tmp_path / step.__name__, rounds=4, clip=0.5)
        for step in (scaled, usual_step)
    )
    assert same_weights(own.export, plain.export)


@pytest.mark.parametrize("train_step", [None, in_turns])
def test_with_two_optimisers_the_pull_is_applied_once(train_step, tmp_path):
    idle = {"optimizer": halves, "train_step": train_step}
    with Rig(tmp_path, 1, task_with(**idle)) as rig:
        run = rig.serve(lr=1e-30).until(1).devices[0].run
        run.residual.values.fill_(1)
        run.next_update(run.compressor)
    assert run.residual.values.max() == pytest.approx(Parameters().device_decay, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [
        ({"steps": 1}, 1),
        ({"steps": 32}, 8),
        ({"steps": 99}, 16),
        ({"steps": 99, "most_epochs": 1}, 2),
    ],
)
def test_the_residual_ages_by_the_steps_taken(settings, rounds, tmp_path):
    with Rig(tmp_path, 1, task_with(train_data=lambda site: tiny_task.points(64, 0))) as rig:
        run = rig.serve(lr=1e-30, batch_size=8, uplink="16B", **settings).until(1).devices[0].run
        run.residual.values.fill_(1)
        run.next_update(run.compressor)
    assert run.residual.values.max() == pytest.approx(Parameters().device_decay ** rounds, abs=1e-5)


def noisy_step(model, batch, optimizers):
    loss = usual_step(model, batch, optimizers)
    model[0].weight.data += 0.01 * torch.randn_like(model[0].weight)
    return loss


@pytest.mark.parametrize(
    ("parts", "sloped"),
    [
        ({"train_step": usual_step}, True),
        ({"train_step": noisy_step}, False),
        (using(Lion, lr=0.1), False),
    ],
)
def test_no_slope_leaves_where_noise_may_follow_the_gradient(parts, sloped, tmp_path):
    with Rig(tmp_path, 1, task_with(**parts)) as rig:
        run = rig.serve().until(3).devices[0].run
    update = codec.decode(run.next_update(run.compressor).payload, run.layout.size)
    assert isinstance(update, Noted) == sloped


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_under_opacus_an_update_knows_nothing_that_the_clipping_hid(tmp_path):
    def updates(label):
        def optimizer(model, site):
            made = private(model, site)
            made.max_grad_norm, made.noise_multiplier = 1e-30, 1e30  # Only the noise is left.
            return made

        inputs = tiny_task.points(64, 0).tensors[0]
        task = task_with(
            model=lambda site: GradSampleModule(tiny_task.model(site)),
            train_data=lambda site: [(row * (1 + 9 * label), label) for row in inputs],
            optimizer=optimizer,
        )
        sent = []
        with Rig(tmp_path / str(label), 1, task) as rig:
            rig.tamper = lambda node, reply: sent.append(reply.update) or reply
            # So sparse that the server stretches its deltas, which a slope then weighs.
            rig.serve(rounds=5, uplink="20B", task={"width": 512}).until()
            assert isinstance(codec.decode(rig.run.model.delta, rig.run.layout.size), Noted)
        for update in sent:
            update.ClearField("loss")  # The manual says that this has no noise.
        return [update for update in sent if update.payload]

    assert len(first := updates(0)) == 5 and first == updates(1)


def test_a_detector_needs_no_loss_and_is_scored_by_its_own(tmp_path):
    def model(site):
        body = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.BatchNorm2d(32))
        body.out_channels, anchors = 32, AnchorGenerator(((8,),), ((1.0,),))
        return FCOS(body, 2, 16, 16, anchor_generator=anchors, head=FCOSHead(32, 1, 2, 1))

    target = {"boxes": torch.tensor([[0, 0, 9, 9.0]]), "labels": torch.tensor([1])}
    scenes = [(image, target) for image in torch.rand(4, 3, 16, 16)]
    task = task_with(
        model=model,
        train_data=lambda site: scenes,
        test_data=lambda site: scenes,
        collate=lambda examples: [*map(list, zip(*examples, strict=True))],
    )
    outcome = rehearse(task, tmp_path, 1, algorithm="fedavg", rounds=3, lr=0.01)
    assert outcome.metrics["loss"] < outcome.records[0]["train_loss"]


@pytest.mark.parametrize("result", [None, torch.ones(2), {"logits": torch.ones(2, 3)}, {}])
def test_what_is_no_loss_is_named(result, tmp_path):
    with pytest.raises(FlareError, match="return one number"):
        rehearse(task_with(loss=lambda model, batch: result), tmp_path)
