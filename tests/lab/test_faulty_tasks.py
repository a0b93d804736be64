"""Tasks that differ between machines, raise, or diverge."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from flare_client.training.task_learner import open_task_learner
from flare_common import Site
from flare_common.errors import FlareError
from flare_common.protocol.greeting import brief_id
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_common.storage.tensor_file import TensorFile
from flare_common.task import load_task
from flare_server.storage.opening import open_run
from rigs import tiny_task
from rigs.deployment import TINY_TASK
from rigs.rig import Rig
from rigs.tiny_task import points
from tests.lab.small_runs import Outcome, rehearse, task_with


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (
            lambda: nn.Sequential(nn.Linear(20, 3)),
            "it has '0.weight' where the server's has 'weight'",
        ),
        (lambda: nn.Linear(20, 4), r"'weight' is trained float32\[4, 20\], but .*\[3, 20\]"),
        (lambda: nn.Linear(20, 3).half(), "'weight' is trained float16.* but trained float32"),
        (lambda: nn.Linear(20, 3, bias=False), "it lacks 'bias'"),
    ],
)
def test_a_model_that_differs_is_refused_before_training(theirs, message, tmp_path):
    task = task_with(model=lambda site: nn.Linear(20, 3) if site.name == "server" else theirs())
    with pytest.raises(FlareError, match=message):
        rehearse(task, tmp_path)
    assert not Outcome(task, tmp_path).records


def test_another_version_of_the_task_is_refused(tmp_path):
    task = task_with(version="2")
    with open_run(tmp_path, task, Settings()) as run, pytest.raises(FlareError) as refusal:
        older = replace(task, version="1")
        open_task_learner(older, Site(), threading.Event(), run.brief, run.settings)
    assert "version '1' here and version '2' on the server" in str(refusal.value)


def unreadable(model, batch):
    raise OSError("the sensor is unplugged")


def not_a_number(model, batch):
    return model(batch[0]).sum() * torch.nan


def with_a_nan_gradient(model, batch):
    return (model(batch[0]) * 0).abs().sum().sqrt()


@pytest.mark.parametrize("algorithm", ["flare", "fedavg"])
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("fault", [unreadable, not_a_number, with_a_nan_gradient])
def test_a_failing_device_is_named_and_leaves_no_trace(fault, steps, algorithm, tmp_path, caplog):
    def fleet(third):
        return task_with(
            train_data=lambda site: third if site.index == 2 else tiny_task.train_data(site),
            loss=lambda model, batch: (fault if len(batch[0]) == 7 else usual)(model, batch),
        )

    usual, settings = task_with().loss, {"rounds": 3, "steps": steps, "algorithm": algorithm}
    faulty = rehearse(fleet(points(7, seed=0)), tmp_path / "faulty", 3, **settings)
    healthy = rehearse(fleet([]), tmp_path / "healthy", 3, **settings)
    assert "device-2" in next(record for record in caplog.records if record.exc_info).getMessage()
    assert {name: d.errors for name, d in faulty.devices().items() if d.errors} == {"device-2": 3}
    states = [outcome.model().state_dict() for outcome in (faulty, healthy)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    state = TensorFile(next(faulty.folder.rglob("device-2/run.safetensors")))
    assert not state.read("residual").any()


def test_a_loss_cut_off_from_the_weights_is_named(tmp_path):
    task = task_with(loss=lambda model, batch: model(batch[0]).detach().mean())
    with pytest.raises(FlareError, match="its loss has no gradient"):
        rehearse(task, tmp_path)


def test_a_caller_that_turned_gradients_off_still_trains(tmp_path):
    with torch.no_grad():
        assert rehearse(task_with(), tmp_path).metrics["accuracy"] > 0.9


def test_a_fault_in_the_metrics_does_not_cost_the_run(tmp_path, caplog):
    outcome = rehearse(task_with(metrics=unreadable, validation_data=tiny_task.test_data), tmp_path)
    assert "the sensor is unplugged" in caplog.text
    assert outcome.exported_accuracy() > 0.9


def test_a_fault_on_every_device_ends_a_simulation_with_its_text(tmp_path):
    with pytest.raises(FlareError, match="device-0 says: OSError: the sensor is unplugged"):
        rehearse(task_with(loss=unreadable), tmp_path)


def regression(dtype=torch.float32, **parts):
    def data(site):
        inputs = points(64, site.index).tensors[0].to(dtype)
        return TensorDataset(inputs, inputs[:, :3])

    return task_with(
        model=lambda site: tiny_task.model(site).to(dtype),
        train_data=data,
        test_data=data,
        loss=lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
        **parts,
    )


def assert_stops_with_a_good_model(task, folder, **settings):
    with pytest.raises(FlareError, match=r"diverged in round \d+: .* --set lr="):
        rehearse(task, folder, rounds=60, eval_every=2, **settings)
    outcome, batch = Outcome(task, folder), task.test_data(Site()).tensors
    assert outcome.facts().state == "diverged"
    assert task.loss(outcome.model(), batch) <= task.loss(outcome.first_model(), batch) * 1.001


@pytest.mark.parametrize("algorithm", ["flare-paper", "fedavg"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("lr", "steps"), [(30, 4), (1e6, 1), (1e6, 4), (1e30, 1)])
def test_divergence_stops_the_run_and_keeps_a_good_model(lr, steps, dtype, algorithm, tmp_path):
    assert_stops_with_a_good_model(
        regression(dtype), tmp_path, algorithm=algorithm, lr=lr, steps=steps
    )


@pytest.mark.parametrize("lr", [30, 1e6, 1e30])
def test_flare_stops_when_adam_diverges(lr, tmp_path):
    task = regression(optimizer=lambda model, site: torch.optim.Adam(model.parameters()))
    assert_stops_with_a_good_model(task, tmp_path, lr=lr)


def test_flare_learns_at_a_rate_that_wrecks_plain_sgd(tmp_path):
    assert_stops_with_a_good_model(regression(), tmp_path / "plain", algorithm="fedavg", lr=1.5)
    outcome = rehearse(regression(), tmp_path / "flare", lr=1.5, rounds=30)
    assert outcome.metrics["loss"] < 0.5 * outcome.records[0]["train_loss"]


def test_flare_stops_at_a_rate_far_past_its_step_limit(tmp_path):
    assert_stops_with_a_good_model(regression(), tmp_path, lr=1e6)


class Swish(nn.Module):
    def forward(self, inputs):
        return inputs * inputs.sigmoid()


def bent_by(bend):
    return task_with(model=lambda site: nn.Sequential(nn.Linear(20, 9), bend, nn.Linear(9, 3)))


@pytest.mark.parametrize(
    ("other", "named"),
    [(nn.Tanh(), "Tanh"), (nn.LeakyReLU(0.5), "negative_slope=0.5"), (Swish(), "Swish")],
)
def test_another_layer_of_the_same_shapes_is_refused_on_either_end(other, named, tmp_path):
    with Rig(tmp_path, 1, bent_by(nn.LeakyReLU())) as rig:
        brief = rig.serve().until(2).run.brief
        rig.devices[0].close()
        greeting = wire.Request(greeting=wire.Greeting(version=2, brief=brief_id(brief)))
        refusal = rig.boot(0, bent_by(other)).answer(greeting.SerializeToString()).fatal
        assert "the layer '1' is" in refusal and named in refusal
        rig.task = bent_by(other)
        with pytest.raises(FlareError, match=f"model has changed: the layer '1' is .*{named}"):
            rig.serve()


def test_a_device_with_another_task_file_says_so(rig, tmp_path, caplog):
    text, statuses = TINY_TASK.read_bytes(), {}
    (tmp_path / "same_task.py").write_bytes(text.replace(b"\n", b"\r\n"))
    (tmp_path / "other_task.py").write_bytes(text.replace(b"+ noise", b"+ 9 * noise"))
    rig.boot(1, load_task(str(tmp_path / "same_task.py")))
    rig.boot(2, load_task(str(tmp_path / "other_task.py")))

    def note(node, reply):
        if reply.HasField("status"):
            statuses[node] = reply.status.task_digest
        return reply

    rig.tamper = note
    digest = rig.serve().until(1).run.brief.task_digest
    assert statuses[0] == statuses[1] == digest != statuses[2]
    assert caplog.text.count("file differs from the server's") == 1
