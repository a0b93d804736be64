"""`flare_lab.simulate`, as a guest in a program."""

import logging
import random
import re
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchmetrics.classification import MulticlassConfusionMatrix

import flare_lab
from flare_common import Site, Task
from flare_common.errors import FlareError
from rigs import tiny_task
from rigs.deployment import TINY_TASK

TASK = Task(model=tiny_task.model, train_data=tiny_task.train_data, test_data=tiny_task.test_data)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same(*results):
    for other in results[1:]:
        torch.testing.assert_close(
            results[0].model.state_dict(), other.model.state_dict(), rtol=0, atol=0
        )


def test_a_file_a_module_and_a_task_train_alike_and_give_the_scored_model(capsys):
    forms = (TINY_TASK, str(TINY_TASK), tiny_task, TASK)
    results = [flare_lab.simulate(task, 2, 4, options={"width": 5}, steps=2) for task in forms]
    assert_same(*results)
    assert len({result.folder for result in results}) == 4
    model, history = results[0].model, results[0].history
    inputs, labels = tiny_task.test_data(Site()).tensors
    assert [line["round"] for line in history] == [1, 2, 3, 4]
    assert history[-1]["metrics"]["accuracy"] == pytest.approx(
        (model(inputs).argmax(1) == labels).double().mean()
    )
    assert (model[0].out_features, model.training) == (5, False)
    assert "Round 4/4" in capsys.readouterr().err


def test_the_host_is_left_as_it_was():
    def state():
        loggers = [logging.getLogger(name) for name in ("", "flare_server", "flare_client")]
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            (torch.get_num_threads(), torch.is_grad_enabled()),
            signal.getsignal(signal.SIGINT),
            [*sys.path],
            [(logger.level, [*logger.handlers]) for logger in loggers],
            [parameter.tolist() for parameter in net.parameters()],
        )

    net = tiny_task.model(Site())
    before = state()
    flare_lab.simulate(TINY_TASK, 2, 2)
    result = flare_lab.simulate(replace(TASK, model=lambda site: net), 2, 2)
    assert state() == before
    assert not result.model[0].weight.equal(net[0].weight)


def test_an_interrupt_leaves_a_run_that_resumes_to_the_same_bits():
    calls = []

    def interrupted(model, batch):
        calls.append(None)
        if len(calls) == 30:
            signal.raise_signal(signal.SIGINT)
        return TASK.loss(model, batch)

    with pytest.raises(KeyboardInterrupt, match="To resume") as stopped:
        flare_lab.simulate(replace(TASK, loss=interrupted), 2, 12)
    folder = Path(re.search("run='(.*)'", str(stopped.value))[1])
    assert 0 < len((folder / "metrics.jsonl").read_text().splitlines()) < 12
    assert_same(flare_lab.simulate(TASK, 2, 12, run=folder), flare_lab.simulate(TASK, 2, 12))


def test_the_result_draws_its_curves_and_exports_the_model_that_patience_chose():
    task = replace(TASK, scorers=lambda site: {"confusion": MulticlassConfusionMatrix(3)})
    result = flare_lab.simulate(task, 2, 50, eval_every=1, best="loss", patience=2, progress=False)
    assert (result.round, len(result.history)) == (1, 3)
    panels = {panel.get_title(): panel for panel in result.plot().axes}
    assert [*panels] == ["training loss", "loss", "accuracy", "confusion"]
    assert [*panels["loss"].lines[0].get_ydata()] == [r["metrics"]["loss"] for r in result.history]
    assert result._repr_png_().startswith(b"\x89PNG")
    result.export("best.safetensors")
    torch.testing.assert_close(load_file("best.safetensors"), dict(result.model.state_dict()))
    assert "is the best model: round 1's, with loss" in (result.folder / "report.html").read_text()


def test_a_notebook_gets_one_bar_that_is_redrawn(monkeypatch):
    shown = []

    def display(bundle, raw, display_id):
        shown.append(bundle)
        return SimpleNamespace(update=lambda bundle, raw: shown.__setitem__(-1, bundle))

    kernel = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None))
    monkeypatch.setitem(sys.modules, "IPython", kernel)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    flare_lab.simulate(replace(TASK, metrics=lambda model, batch: {"<b>": 1}), 2, 3)
    (bundle,) = shown
    assert re.fullmatch(
        r'<progress value="3" max="3"></progress> Round 3/3.*&lt;b&gt; 1', bundle["text/html"]
    )


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        (TASK, {"upink": "1kB"}, "Did you mean 'uplink'"),
        (TASK, {"devices": 0}, "devices cannot be 0"),
        (TASK, {"devices": ["absent"]}, "absent does not exist"),
        (TASK, {"presence": 30}, "from 0 to 1"),
        ("mnist-cn", {}, "Did you mean 'mnist-cnn'"),
        (tiny_task.model, {}, "task cannot be a function"),
        (replace(TASK, model=torch.nn.Linear(1, 1)), {}, "lambda site"),
    ],
)
def test_a_slip_is_named_before_a_folder_is_made(task, arguments, message):
    with pytest.raises(FlareError, match=message):
        flare_lab.simulate(task, **arguments)
    assert not Path("runs").exists()
