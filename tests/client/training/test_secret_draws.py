"""No two real devices draw the same numbers, and the run's seed tells nothing of them."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from flare_client import client_app
from flare_client.assembly import site_of
from flare_client.options import Options
from flare_client.training.task_learner import open_task_learner
from flare_common.console.config import combine
from flare_common.learning.randomness import seeded
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_server import FlareStrategy
from rigs.deployment import TINY_TASK
from rigs.memory_grid import MemoryGrid
from tests.lab.small_runs import task_with


def draws():
    return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()


def drawn_on(state, **flags):
    """What a new process draws while it loads its data, and in round 1 with that round's batch."""
    usual, seen = task_with(), {}

    def train_data(site):
        seen["load"] = draws()
        return usual.train_data(site)

    def loss(model, batch):
        seen["train"] = (*draws(), batch[0].sum().item())
        return usual.loss(model, batch)

    site, settings = site_of(combine(Options, {"state": state}, flags)), TrainingSettings(steps=1)
    task = replace(usual, train_data=train_data, loss=loss)
    open_task_learner(task, site, None, wire.Brief(), settings).train(1, settings, ())
    return seen


def test_a_real_device_shares_no_draw_with_another_or_with_a_trial(tmp_path):
    devices = drawn_on(tmp_path / "a"), drawn_on(tmp_path / "b")
    trial = drawn_on(tmp_path / "c", partition="0/1")
    numbers = [n for seen in (*devices, trial) for n in (*seen["load"], *seen["train"])]
    assert len({*numbers[:14]}) == 14 and not {*numbers[:14]} & {*numbers[14:]}
    assert trial == drawn_on(tmp_path / "d", partition="0/1")


def test_a_restart_keeps_the_datas_split_but_never_repeats_a_rounds_noise(tmp_path):
    before, after = drawn_on(tmp_path), drawn_on(tmp_path)
    assert before["load"] == after["load"]
    assert not {*before["train"]} & {*after["train"]}
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0


def test_a_secret_fills_torchs_generator_with_more_than_a_seed():
    with seeded(1 << 200):
        state = torch.get_rng_state().numpy()[24 : 24 + 8 * 624].view(np.uint64)
        found = torch.empty(700, dtype=torch.int32).random_().tolist()
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": state, "pos": 624}}
    assert found == (twister.random_raw(700) % 2**31).tolist()
    # Seeding makes each word follow from the one before.
    assert state[1] != (1812433253 * int(state[0] ^ state[0] >> 30) + 1) % 2**32


@pytest.mark.parametrize("partitioned", [False, True])
def test_only_a_supernode_with_a_partition_repeats_its_run(partitioned, tmp_path):
    def trained(folder):
        grid = MemoryGrid(client_app.app, folder, 1, task=str(TINY_TASK))
        if not partitioned:
            del grid.nodes[10]["partition-id"]
        strategy = FlareStrategy(TINY_TASK, run=folder / "run", status="off")
        return strategy.start(grid, num_rounds=1).arrays.to_torch_state_dict()["2.weight"]

    assert trained(tmp_path / "a").equal(trained(tmp_path / "b")) == partitioned
