from functools import cache, partial
from types import SimpleNamespace

import pytest
from flwr.app import ArrayRecord
from torch import nn

from flare_common import Site, Task
from flare_common.model.sharing import Unshared, may_keep_parts, share_parts
from flare_common.task import installed_task
from flare_server.flower.app_task import starting_from
from rigs import tiny_task

NET = nn.Linear(2, 2)
BY_NAME, HOLDER, WEIGHT = {"nets": [NET]}, SimpleNamespace(net=NET), NET.weight
cached = cache(lambda: nn.Linear(2, 2))


def helper(depth):
    return helper(depth - 1) if depth else NET


class Factory:
    def __init__(self):
        self.net = NET

    def make(self, site):
        return self.net


WAYS = {
    "directly": lambda site: NET,
    "as a layer": lambda site: nn.Sequential(NET, nn.ReLU()),
    "as a weight": lambda site: nn.ParameterList([WEIGHT]),
    "by a helper": lambda site: helper(1),
    "by a cache": lambda site: cached(),
    "in containers": lambda site: BY_NAME["nets"][0],
    "as an attribute": lambda site: HOLDER.net,
    "as a default": lambda site, net=NET: net,
    "in a partial": partial(lambda net, site: net, NET),
    "in a method": Factory().make,
    "with initial arrays": starting_from(
        ArrayRecord(NET.state_dict()), Task(lambda site: NET, tiny_task.train_data)
    ).model,
}


@pytest.mark.parametrize("way", WAYS)
def test_each_call_gives_a_model_of_its_own_though_the_task_keeps_one(way):
    built, kept = Task(WAYS[way], tiny_task.train_data).seeded_model(Site(), 0), WAYS[way](Site())
    assert not share_parts(built, kept)
    assert next(built.parameters()).equal(next(kept.parameters()))


def test_a_kept_model_with_a_new_head_follows_from_the_seed_from_the_first_call_on():
    kept = nn.Sequential(NET, nn.Identity())

    def make(site):
        kept[1] = nn.Linear(2, 3)
        return kept

    real = Task(make, tiny_task.train_data).seeded_model(Site(), 0)
    simulated = Task(Unshared(make), tiny_task.train_data)
    for _ in range(2):
        built = simulated.seeded_model(Site(), 0)
        assert built[1].weight.equal(real[1].weight) and not share_parts(built, kept)


@pytest.mark.parametrize("name", ["mnist-cnn", "mnist-fc", "cifar-vgg11", "shakespeare-gru"])
def test_a_task_that_keeps_nothing_is_not_built_twice(name):
    assert not may_keep_parts(installed_task(name).model)
