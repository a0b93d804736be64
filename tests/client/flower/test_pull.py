import copy

import pytest
import torch
from torch import nn

from flare_client import pull
from flare_client.flower.pull import guided
from flare_client.training.data import SiteData
from flare_client.training.task_learner import TaskLearner
from flare_common import Site
from flare_common.algorithms import BUILT_IN
from flare_common.algorithms.base import LocalRound
from flare_common.algorithms.baselines import Clip
from flare_common.errors import FlareError
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings
from flare_common.task import Task
from rigs import tiny_task

SETTINGS = TrainingSettings(steps=3, batch_size=200, clip=0.5, mu=0.5)
DATA = tiny_task.points(200, seed=1)


def round_on(model, algorithm):
    weights = Weights(copy.deepcopy(model))
    g = weights.flat.clone()
    a = torch.randn(len(g), generator=torch.Generator().manual_seed(1))
    local = LocalRound(1, weights.flat, g, a, 1, weights.parameters, weights.layout, SETTINGS)
    return weights, [guide(local) for guide in (*BUILT_IN[algorithm].guides, Clip)]


def users_loop(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(SETTINGS.steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(DATA.tensors[0]), DATA.tensors[1]).backward()
        pull(model, optimizer)
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("algorithm", BUILT_IN)
def test_pull_in_a_users_loop_equals_our_own_training(algorithm):
    torch.manual_seed(0)
    model = tiny_task.model(Site())
    ours, guides = round_on(model, algorithm)
    task = Task(tiny_task.model, lambda site: DATA)
    TaskLearner(task, Site(), ours, SiteData(task, Site(), 0)).train(1, SETTINGS, guides)
    unguided = users_loop(copy.deepcopy(model))
    with guided(*round_on(model, algorithm)):
        theirs = users_loop(model)
    torch.testing.assert_close(theirs, ours.flat)
    assert not torch.allclose(theirs, unguided, atol=1e-4)


def test_an_optimiser_that_outlives_the_round_is_left_alone():
    model = tiny_task.model(Site())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with guided(*round_on(model, "flare")):
        users_loop(model, optimizer)
    twin = copy.deepcopy(model)
    assert users_loop(model, optimizer).equal(users_loop(twin))


def test_another_model_is_refused():
    with guided(*round_on(tiny_task.model(Site()), "flare")), pytest.raises(FlareError):
        users_loop(nn.Linear(tiny_task.FEATURES, 3))


def test_a_fused_step_under_a_scaler_is_guided_as_a_plain_one():
    model, scaler = tiny_task.model(Site()), torch.amp.GradScaler("cpu")
    with guided(*round_on(model, "flare")):
        plain = users_loop(copy.deepcopy(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
    with guided(*round_on(model, "flare")):
        pull(model, optimizer)
        for overflow in [torch.inf] + SETTINGS.steps * [1]:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(DATA.tensors[0]), DATA.tensors[1])
            scaler.scale(overflow * loss).backward()
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(nn.utils.parameters_to_vector(model.parameters()), plain)
