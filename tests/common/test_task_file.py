"""Slips in a task file are named when it is loaded."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from flare_common.errors import FlareError
from flare_common.learning.randomness import seeded
from flare_common.task import load_task

REQUIRED = "from torch import nn\ndef model(site): ...\ndef train_data(site): ...\n"


def load(folder, text):
    (folder / "mine.py").write_text(text)
    return load_task(str(folder / "mine.py"))


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("def optimiser(model, site): ...", "optimizer"),
        ("def configure_optimizers(model, site): ...", "optimizer"),
        ("def make_optimizer(model, site): ...", "optimizer"),
        ("def collate_fn(examples): ...", "collate"),
        ("def val_data(site): ...", "validation_data"),
        ("def valid_dataset(site): ...", "validation_data"),
        ("def test_dataset(site): ...", "test_data"),
        ("def testData(site): ...", "test_data"),
        ("def metric(model, batch): ...", "metrics"),
        ("def compute_metrics(model, batch): ...", "metrics"),
        ("def loss_function(model, batch): ...", "loss"),
        ("loss_fn = nn.MSELoss()", "loss"),
        ("criterion = nn.MSELoss()", "loss"),
        ("SETTINGS = {'steps': 8}", "settings"),
        ("VERSION = 2", "version"),
    ],
)
def test_a_near_miss_is_an_error(line, meant, tmp_path):
    with pytest.raises(FlareError, match=f"Did you mean '{meant}'"):
        load(tmp_path, REQUIRED + line)


@pytest.mark.parametrize(
    "lines",
    [
        "from torch.optim import Optimizer, optimizer",
        "from torch.nn.functional import l1_loss, mse_loss",
        "def _optimiser(): ...",
        "def load_data(): ...\ndef build_model(): ...\nclass Model: ...\nMODEL = 'gpt2'",
        "criterion = nn.MSELoss()\ndef loss(model, batch): ...",
        "def optimizer(model, site, lr=0.1): ...",
    ],
)
def test_other_names_are_the_task_s_own(lines, tmp_path):
    assert load(tmp_path, REQUIRED + lines).name == "mine"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def model(site): ...", r"has no train_data\(site\)"),
        (REQUIRED + "def model(): ...", r"def model\(site\)"),
        (REQUIRED + "model = nn.Linear(2, 2)", r"def model\(site\)"),
        (REQUIRED + "loss = nn.MSELoss()", r"def loss\(model, batch\)"),
        (REQUIRED + "def optimizer(parameters): ...", r"def optimizer\(model, site\)"),
        (REQUIRED + "test_data = [1, 2]", r"def test_data\(site\)"),
        (REQUIRED + "settings = [8]", "must be a dict"),
    ],
)
def test_a_part_of_the_wrong_form_is_named(text, message, tmp_path):
    with pytest.raises(FlareError, match=message):
        load(tmp_path, text)


def test_a_task_imports_the_files_beside_it(tmp_path):
    (tmp_path / "my_own_network.py").write_text("def model(site): return 'built'")
    task = load(tmp_path, "from my_own_network import model\ndef train_data(site): ...")
    assert task.model(None) == "built"


OPTIONS = "settings = {'task': {'freeze': False, 'classes': ['cat'], 'rate': 0.5, 'file': 'a'}}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freez": True}, "Did you mean 'freeze'"),
        ({"Freeze": True}, "Did you mean 'freeze'"),
        ({"freeze": "no"}, "like its default, false"),
        ({"classes": "cat,dog"}, r'like its default, \["cat"\]'),
        ({"rate": "0,5"}, "like its default, 0.5"),
    ],
)
def test_a_slip_in_a_declared_option_is_named(options, message, tmp_path):
    task = load(tmp_path, REQUIRED + OPTIONS)
    task.check_options({"freeze": True, "rate": 1, "file": 2024, "undeclared": 3})
    with pytest.raises(FlareError, match=message):
        task.check_options(options)


def test_training_leaves_the_hosts_generators_as_they_were(rig):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    with seeded(5):
        expected = draws()
    with seeded(5):
        rig.task = replace(rig.task, test_data=None, validation_data=rig.task.test_data)
        for node in range(3):
            rig.boot(node)
        rig.serve(rounds=2).until()
        assert draws() == expected
