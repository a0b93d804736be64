"""What stays on a device: personal tensors, and all else that its learner keeps."""

import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn
from torch.utils.data import IterableDataset, Subset

from flare_client.training.learner import DivergedError, SittingOut
from flare_client.training.task_learner import open_task_learner
from flare_common import Site
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.task import load_task
from rigs import personal_task, tiny_task
from rigs.deployment import Deployment, same_weights
from rigs.rig import Rig
from tests.lab.small_runs import rehearse, task_with
from tests.lab.test_models import Net, frozen_backbone, head, with_buffer

TASK = Path(personal_task.__file__)


def test_a_deployment_with_a_restart_gives_the_simulations_bits(tmp_path):
    exports = [tmp_path / f"{index}.safetensors" for index in range(2)]
    with Deployment(tmp_path, TASK) as fleet:
        server = fleet.server("--rounds", 40, "--set", "min_updates=2", "--every", "30ms")
        devices = [fleet.device(index, 2, "--export", exports[index]) for index in range(2)]
        fleet.wait_for_round(10)
        devices[1].terminate()
        assert devices[1].wait(60) == 0 and len(fleet.records()) < 40
        devices[1] = fleet.device(1, 2, "--export", exports[1])
        assert [process.wait(120) for process in (server, *devices)] == [0, 0, 0]
    simulated = rehearse(load_task(str(TASK)), tmp_path / "simulated", rounds=40)
    assert same_weights(fleet.run / "model.safetensors", simulated.export)
    assert fleet.records()[-1]["metrics"] == simulated.metrics
    assert simulated.metrics["accuracy"] > 0.95
    for index, export in enumerate(exports):
        load_model(model := personal_task.model(None).eval(), export)
        inputs, labels = personal_task.validation_data(Site(index=index)).tensors
        assert (model(inputs).argmax(1) == labels).float().mean() > 0.95
    untrained = simulated.first_model().head.state_dict()
    torch.testing.assert_close(simulated.model().head.state_dict(), untrained, rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ["flare", "fedavg"])
def test_no_frame_holds_a_personal_tensors_name_or_values(algorithm, tmp_path):
    def note(node, reply):
        frames.append(reply.SerializeToString())
        for tensor in rig.devices[node].run.learner.weights.personal.values() if rig.now else ():
            rows = tensor.detach().flatten()[:2]
            values.add(rows.numpy().tobytes() if rows.abs().unique().numel() == 2 else b"head")
        return reply

    frames, values = [], {b"head"}
    with Rig(tmp_path, 2, load_task(str(TASK))) as rig:
        rig.serve(rounds=5, algorithm=algorithm, eval_every=1).until(1)
        rig.tamper = note
        rig.until()
    traffic = b"".join([*frames, *(request.SerializeToString() for _, request in rig.requests)])
    assert len(values) > 20 and not any(value in traffic for value in values)
    assert rig.run.layout.size == 6 * 12 + 12 and not rig.run.layout.travelling


def test_a_round_that_fails_leaves_personal_tensors_as_they_were(tmp_path):
    def loss(model, batch):
        steps.append(None)
        return task.loss(model, batch) * (torch.nan if len(steps) == fails_at else 1)

    task, steps, fails_at = load_task(str(TASK)), [], 0
    with Rig(tmp_path, 1, replace(task, loss=loss)) as rig:
        run = rig.serve().until(2).devices[0].run
        before, fails_at = torch.cat([*map(torch.flatten, personal_of(run))]), len(steps) + 2
        with pytest.raises(DivergedError, match="the loss is nan"):
            run.next_update(run.compressor)
        assert torch.cat([*map(torch.flatten, personal_of(run))]).equal(before)


def personal_of(run):
    return run.learner.weights.personal.values()


def test_simulated_devices_share_no_state_of_the_model_object(tmp_path):
    def model(site):
        return Net(lambda net, x: net.own[0](net.body(x)), body=nn.Linear(6, 4), own=[head(4)])

    def optimizer(model, site):
        return torch.optim.SGD([*model.parameters(), *model.own[0].parameters()], 0.05)

    task = replace(load_task(str(TASK)), model=model, optimizer=optimizer, personal=())
    simulated = rehearse(task, tmp_path / "simulated", rounds=30)
    with Rig(tmp_path, 2, task) as rig:
        rig.serve(rounds=30).until()
    assert same_weights(rig.run.folder / "model.safetensors", simulated.export)
    assert simulated.metrics["accuracy"] > 0.95


def test_simulated_devices_do_not_share_a_model_that_the_task_keeps_out_of_sight(tmp_path):
    task = load_task(str(TASK))
    kept = SimpleNamespace(models=[task.seeded_model(Site(), 0)])
    shared = rehearse(replace(task, model=lambda site: kept.models[0]), tmp_path / "kept", rounds=5)
    assert same_weights(shared.export, rehearse(task, tmp_path / "built", rounds=5).export)


class Stream(IterableDataset):
    def __init__(self, site):
        self.examples = tiny_task.points(300, site.index)

    def __len__(self):
        return len(self.examples)

    def __iter__(self):
        return iter(Subset(self.examples, range(len(self))))


def averaging(site):
    def centred(net, inputs):
        if net.training:
            net.held.lerp_(inputs.mean(0), 0.1)
        return net.head(inputs - net.held)

    return with_buffer(Net(centred, head=head()), torch.zeros(tiny_task.FEATURES))


LASTING = {
    "a buffer that training reads": {"model": averaging},
    "a stream's position": {"train_data": Stream, "test_data": Stream},
    "an optimiser's state": {
        "optimizer": lambda model, site: torch.optim.RAdam(model.parameters())
    },
    "Adam's second moment": {"optimizer": lambda model, site: torch.optim.Adam(model.parameters())},
    "a personal head": {"personal": ["2"]},
}


@pytest.mark.parametrize("name", LASTING)
def test_a_clean_restart_changes_nothing(name, tmp_path):
    task = task_with(**LASTING[name])
    rehearse(task, tmp_path / "parts", rounds=3)
    resumed = rehearse(task, tmp_path / "parts", rounds=8)
    assert same_weights(resumed.export, rehearse(task, tmp_path / "whole", rounds=8).export)


@pytest.mark.parametrize("name", LASTING)
def test_a_round_that_a_stop_cuts_short_leaves_no_trace(name, tmp_path):
    def trained(stops):
        def loss(model, batch):
            if stops and stopping:
                stop.set()
            return task_with().loss(model, batch)

        stop, stopping, settings = threading.Event(), False, TrainingSettings()
        task, site = task_with(**LASTING[name], loss=loss), Site(state=tmp_path)
        learner = open_task_learner(task, site, stop, wire.Brief(), settings)
        learner.train(1, settings, ())
        start, stopping = learner.weights.flat.clone(), True
        if stops:
            with pytest.raises(SittingOut):
                learner.train(2, settings, ())
        stop.clear()
        stopping = False
        learner.weights.load(start)
        learner.train(2, settings, ())
        return learner.weights.flat

    assert trained(stops=True).equal(trained(stops=False))


def test_a_stream_is_read_in_order_from_round_to_round(tmp_path):
    def loss(model, batch):
        seen.append(batch[0])
        return task_with().loss(model, batch)

    seen = []
    rehearse(task_with(train_data=Stream, test_data=None, loss=loss), tmp_path, 1, rounds=4)
    inputs = Stream(Site()).examples.tensors[0]
    assert torch.cat(seen[-16:]).equal(inputs.repeat(2, 1)[: 16 * 32])


def test_a_save_holds_only_what_is_trained(tmp_path):
    optimizer = LASTING["an optimiser's state"]
    outcome = rehearse(task_with(model=frozen_backbone, **optimizer), tmp_path, rounds=3)
    saved = load_file(next(outcome.folder.rglob("device-0/run.safetensors")))
    trained, frozen = 4 * (400 * 3 + 3), 4 * 400 * tiny_task.FEATURES
    assert 4 * trained < sum(tensor.nbytes for tensor in saved.values()) < frozen
