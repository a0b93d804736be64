"""Devices that are shared among processes."""

import os
import signal

import psutil
import pytest
import torch

from flare_common.errors import FlareError
from flare_common.settings import Settings
from flare_lab import crews
from flare_lab.simulation import simulate
from rigs import tiny_task
from rigs.deployment import same_weights
from tests.lab.small_runs import task_with


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(crews, "FEWEST_DEVICES", 2)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_any_number_of_crews_ends_with_the_same_bits_even_after_one_dies(tmp_path, threads):
    def train_data(site):
        (tmp_path / f"process-{os.getpid()}").touch()
        return tiny_task.train_data(site)

    def kill_a_crew(record):
        if record["round"] in (4, 8):
            crew = next(c for c in psutil.Process().children() if c.pid not in strangers)
            crew.send_signal(signal.SIGKILL)

    def run(name, count, **options):
        threads(count)
        settings = Settings(rounds=12, uplink="40B")
        simulate(task, tmp_path / name, settings, 7, presence=0.8, **options)
        return tmp_path / name / "model.safetensors"

    task, strangers = task_with(train_data=train_data), {c.pid for c in psutil.Process().children()}
    alone = run("alone", 1)
    assert same_weights(alone, run("shared", 3))
    assert len([*tmp_path.glob("process-*")]) == 4
    for count in (3, 2):
        with pytest.raises(FlareError, match="has died"):
            run("killed", count, on_round=kill_a_crew)
    assert same_weights(alone, run("killed", 1))
    assert {child.pid for child in psutil.Process().children()} <= strangers


def test_a_devices_error_reaches_the_caller(tmp_path, threads):
    def model(site):
        if site.index == 3:
            raise FlareError("No model for this one.")
        return tiny_task.model(site)

    threads(2)
    with pytest.raises(FlareError, match="No model for this one"):
        simulate(task_with(model=model), tmp_path, Settings(rounds=2), 4)
