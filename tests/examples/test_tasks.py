"""Brief runs of the examples' tasks, on made-up data."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, load_model
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights, resnet18

from flare_common import Site
from flare_common.console.config import combine
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.simulation import simulate
from rigs.deployment import records
from tests.examples.made_up_images import write_images
from tests.examples.shell import ROOT


def run(example, folder, devices, data=None, **settings):
    torch.set_num_threads(1)
    task = load_task(str(ROOT / "examples" / example / "task.py"))
    settings = combine(Settings, task.settings, {"eval_every": 1000}, settings)
    assert simulate(task, folder, settings, devices, data)
    return task, Site(data, options=settings.task), records(folder)


@pytest.mark.parametrize("freeze", [False, True])
def test_image_folder(freeze, tmp_path):
    data = write_images(tmp_path / "data", ["ant", "bee", "cow"], train=30, test=20)
    lacking = shutil.copytree(data, tmp_path / "lacking", ignore=shutil.ignore_patterns("ant"))
    options = {"classes": ["ant", "bee", "cow"], "pixels": 32, "freeze": freeze}
    scale = {"rounds": 24, "steps": 2, "batch_size": 16, "task": options}
    task, site, rounds = run("image-folder", tmp_path / "run", [data, lacking], data, **scale)
    model = resnet18(num_classes=3).eval()
    model.load_state_dict(load_file(tmp_path / "run/model.safetensors"))
    prepare = ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=32)
    images, labels = torch.utils.data.default_collate(list(ImageFolder(data / "test", prepare)))
    accuracy = (model(images).argmax(1) == labels).double().mean().item()
    assert accuracy == pytest.approx(rounds[-1]["metrics"]["accuracy"])
    assert accuracy > 0.6
    assert rounds[0]["down_bytes"] == 0
    assert model.bn1.running_mean.equal(task.model(site).bn1.running_mean) == freeze
    assert (rounds[-1]["up_bytes"] > sum(b.numel() for b in model.buffers())) != freeze


def test_language_model(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"Pump {i % 7} hums; valve {i % 5} sighs.\r\n" for i in range(100)))
    scale = {"rounds": 3, "steps": 2, "batch_size": 2, "task": {"length": 16}}
    task, site, rounds = run("language-model", tmp_path / "run", 2, text, **scale)
    model, held_out = task.model(site), task.test_data(site)
    before = task.loss(model, held_out).item()
    load_model(model, tmp_path / "run/model.safetensors")
    after = task.loss(model, held_out).item()
    assert after == pytest.approx(rounds[-1]["metrics"]["loss"], rel=1e-4)
    assert after < before
    assert rounds[0]["down_bytes"] == 0
    assert max(record["up_bytes"] for record in rounds) <= 2 * 6553


def test_sensor_autoencoder(tmp_path):
    weather, load = np.random.default_rng(0).uniform(size=(2, 1000))
    columns = [40 * weather + 20 * load, 90 - 70 * weather, 900 + 150 * weather, 45 * load]
    header = "Temperature (°C),Humidity (%),Pressure (hPa),Vibration (mm/s)"
    np.savetxt(data := tmp_path / "pump.csv", np.stack(columns, 1), "%.2f", ",", header=header)
    task, site, rounds = run("sensor-autoencoder", tmp_path / "run", 2, data, rounds=200)
    model, usual = task.model(site), task.validation_data(site)
    load_model(model, tmp_path / "run/model.safetensors")
    assert rounds[-1]["metrics"]["loss"] < 0.1 * usual.var(0).mean()
    overheated = usual + torch.tensor([0.6, 0, 0, 0])
    assert task.loss(model, overheated) > 5 * task.loss(model, usual)
