"""Training on an NVIDIA GPU, against the same on the CPU. Without one, these are skipped."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix

import flare_lab
from flare_common import Site
from flare_common.algorithms import BUILT_IN
from rigs import tiny_task
from rigs.deployment import Deployment, same_weights
from rigs.rig import Rig
from tests.client.flower.test_app_learner import loss_on, run
from tests.lab.small_runs import rehearse, task_with
from tests.lab.test_models import MODELS, assert_trains_and_exports, residual_network

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = "cuda"
OPTIMIZERS = {
    "momentum": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=0.01),
    "fused adam": partial(torch.optim.AdamW, lr=0.01, fused=True),
    "amsgrad": partial(torch.optim.Adam, lr=0.01, amsgrad=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.05),
}


def stepped_by(name, **parts):
    return task_with(optimizer=lambda model, site: OPTIMIZERS[name](model.parameters()), **parts)


def on_gpu(task):
    return replace(task, model=lambda site: task.model(site).to(GPU))


def assert_like_the_cpu(task, folder, **settings):
    cpu, gpu = (
        rehearse(task, folder / name, rounds=4, processor=processor, **settings)
        for name, processor in (("cpu", "cpu"), ("gpu", GPU))
    )
    torch.testing.assert_close(load_file(gpu.export), load_file(cpu.export), rtol=0, atol=2e-3)
    assert gpu.metrics == pytest.approx(cpu.metrics, abs=0.01)
    return cpu, gpu


@pytest.mark.parametrize("algorithm", BUILT_IN)
def test_each_algorithm_gives_the_model_that_the_cpu_does(algorithm, tmp_path):
    assert_like_the_cpu(task_with(), tmp_path, algorithm=algorithm)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimiser_gives_the_model_that_the_cpu_does(name, tmp_path):
    assert_like_the_cpu(stepped_by(name), tmp_path, uplink="10kB")


def test_scorers_give_what_they_do_on_the_cpu(tmp_path):
    def scorers(site):
        return {"recall": MulticlassAccuracy(3), "confusion": MulticlassConfusionMatrix(3)}

    task = task_with(scorers=scorers, validation_data=tiny_task.test_data)
    cpu, gpu = assert_like_the_cpu(task, tmp_path)
    assert gpu.records[-1]["tables"] == cpu.records[-1]["tables"]


@pytest.mark.parametrize("name", MODELS)
def test_each_model_trains_and_its_export_scores_as_reported_on_the_cpu(name, tmp_path):
    assert_trains_and_exports(name, tmp_path, tolerance=0.01, processor=GPU)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_trains(dtype, tmp_path):
    def loss(model, batch):
        with torch.autocast(GPU, dtype):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    assert rehearse(task_with(loss=loss), tmp_path, processor=GPU).metrics["accuracy"] > 0.9


def test_private_training_learns(tmp_path):
    outcome = rehearse(task_with(), tmp_path, epsilon=8, processor=GPU)
    assert outcome.metrics["accuracy"] > 0.85 and outcome.records[-1]["epsilon"] <= 8


@pytest.mark.parametrize("name", ["adam", "fused adam", "adagrad"])
@pytest.mark.parametrize("gpu_server", [False, True])
def test_a_mixed_fleet_holds_one_model_and_may_change_processors(name, gpu_server, tmp_path):
    task = stepped_by(name, model=residual_network)
    tasks = [task, on_gpu(task)]
    with Rig(tmp_path, 2, tasks[gpu_server]) as rig:
        for rounds in (4, 8):
            for node, own in enumerate(tasks):
                rig.boot(node, own)
            rig.serve(rounds=rounds, eval_every=2).until()
            for device in rig.devices.values():
                device.save()
                assert device.run.replica.values.cpu().equal(rig.run.model.replica.values.cpu())
            tasks.reverse()
        assert [line["devices"] for line in rig.records()] == [2] * 8
        assert not any(map(rig.blocks_sent, range(2)))
        assert rig.records()[-1]["metrics"]["accuracy"] > 0.85


@pytest.mark.parametrize("format", ["safetensors", "onnx"])
def test_a_result_exports(format, tmp_path):
    task = task_with(model=residual_network)
    result = flare_lab.simulate(task, 2, rounds=3, run=tmp_path / "run", processor=GPU)
    result.export(tmp_path / "exported", format)
    assert (tmp_path / "exported").stat().st_size > 4000


@pytest.mark.parametrize("name", ["momentum", "adam", "fused adam"])
def test_a_flower_app_that_moves_its_model_gives_what_it_does_on_the_cpu(name, tmp_path):
    def final(processor, folder):
        def model():
            return tiny_task.model(Site()).to(processor)

        return run(folder, model, loss_on(1, processor), [], OPTIMIZERS[name], 3, uplink="10kB")[0]

    cpu = final("cpu", tmp_path / "cpu")
    torch.testing.assert_close(final(GPU, tmp_path / "gpu"), cpu, rtol=0, atol=2e-3)


def test_real_processes_on_either_processor_export_one_model_though_the_server_is_killed(tmp_path):
    settings = "--rounds", 40, "--min-devices", 2, "--every", "30ms", "--set", f"processor={GPU}"
    with Deployment(tmp_path) as fleet:
        exports = [tmp_path / f"{index}.safetensors" for index in range(2)]
        devices = [
            fleet.device(index, 2, "--export", exports[index], "--processor", processor)
            for index, processor in enumerate(("cpu", GPU))
        ]
        server = fleet.server(*settings)
        fleet.wait_for_round(10)
        server.kill()
        server.wait()
        assert [process.wait(120) for process in (fleet.server(*settings), *devices)] == [0, 0, 0]
        assert all(same_weights(export, fleet.run / "model.safetensors") for export in exports)
