"""Flower apps whose arrays are not what they seem."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from flare_client import flare_mod, pull
from flare_common import codec
from flare_common.codec.payload import Noted
from flare_common.flower.frames import frame_in
from flare_common.protocol.wire import round_pb2 as wire
from flare_server import FlareStrategy
from rigs.memory_grid import MemoryGrid
from rigs.tiny_task import FEATURES, points


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01)


def run(folder, model, loss, mods=(), optimizer_for=adam, steps=1, **settings):
    """Returns the final arrays, and the updates that led to them."""
    app, updates = ClientApp(mods=[flare_mod, *mods]), []

    @app.train()
    def train(message, context):
        own = model()
        own.load_state_dict(message.content["arrays"].to_torch_state_dict())
        pull(own, optimizer := optimizer_for(own.parameters()))
        for _ in range(steps):
            optimizer.zero_grad()
            (value := loss(own)).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": 1, "loss": value.item()})
        return Message(
            RecordDict({"a": ArrayRecord(own.state_dict()), "m": metrics}), reply_to=message
        )

    def note(message, reply):
        updates.append(wire.Reply.FromString(frame_in(reply)).update.payload)
        return reply

    grid = MemoryGrid(app, folder, 1)
    grid.tamper = note
    torch.manual_seed(0)
    strategy = FlareStrategy(
        run=folder / "run", status="off", evaluate_on_devices=False, **settings
    )
    result = strategy.start(grid, ArrayRecord(model().state_dict()), 4)
    return result.arrays.to_torch_state_dict(), [update for update in updates if update]


def only_noise(message, context, call_next):
    """The limit of a privacy mod: the reply does not depend on the data at all."""
    sent, reply = message.content["arrays"], call_next(message, context)
    noise = np.random.default_rng(message.content["config"]["server-round"])
    reply.content["a"] = ArrayRecord(
        {k: Array(v.numpy() + noise.random(v.shape, np.float32)) for k, v in sent.items()}
    )
    return reply


def linear():
    return nn.Linear(FEATURES, 3)


def loss_on(seed, processor="cpu"):
    inputs, labels = (tensor.to(processor) for tensor in points(20, seed).tensors)
    return lambda model: nn.functional.cross_entropy(model(inputs), labels)


def test_nothing_of_the_gradients_gets_round_a_privacy_mod(tmp_path):
    first, second = (run(tmp_path / str(s), linear, loss_on(s), [only_noise])[1] for s in (1, 2))
    assert len(first) == 4 and first == second


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_under_opacus_the_loss_does_not_shape_an_update(tmp_path):
    def model():
        return GradSampleModule(nn.Linear(FEATURES, 600))

    def only_its_noise(parameters):
        terms = {"noise_multiplier": 1e30, "max_grad_norm": 1e-30, "expected_batch_size": 20}
        return DPOptimizer(adam(parameters), **terms)

    def updates(scale):
        def loss(own):
            return scale * loss_on(1)(own)

        return run(tmp_path / str(scale), model, loss, [], only_its_noise, uplink="20B")[1]

    assert len(first := updates(1)) == 4 and first == updates(1e-3)


@pytest.mark.parametrize("mods", [[], [LocalDpMod(1, 0.01, 1, 1e-5)]])
def test_a_slope_is_sent_only_without_flowers_own_privacy_mod(mods, tmp_path):
    _, updates = run(tmp_path, linear, loss_on(1), mods)
    assert isinstance(codec.decode(updates[-1], 3 * FEATURES + 3), Noted) == (not mods)


def test_two_equal_tensors_that_are_not_tied_both_train(tmp_path):
    def twins():
        return nn.ParameterList([torch.ones(3), torch.ones(3)])

    arrays, _ = run(tmp_path, twins, lambda pair: (pair[0] + pair[1]).sum(), algorithm="fedavg")
    assert [*arrays["0"], *arrays["1"]] == pytest.approx(6 * [0.96])
