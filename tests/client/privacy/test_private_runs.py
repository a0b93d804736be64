"""A private run from end to end: what leaves a device, what it refuses and what it remembers."""

import json
from dataclasses import replace

import pytest
import torch
from flwr.app import ArrayRecord, Context, RecordDict
from opacus import GradSampleModule
from safetensors import safe_open
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import flare_lab
from flare_client import client_app, flare_mod
from flare_client.privacy.protecting import LEDGER, Protection
from flare_common import Task
from flare_common.errors import FlareError
from flare_common.flower.internals import message_from_server
from flare_common.privacy.disclosure import WITHHELD_TEXT
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_lab.simulation import simulate
from flare_server import FlareStrategy
from flare_server.status.prometheus import exposition
from flare_server.status.reading import RunReader
from flare_server.status.text import as_text
from rigs import tiny_task
from rigs.deployment import records
from rigs.memory_grid import MemoryGrid
from rigs.privacy import drowned, noise_scaled, repeatable_secrets
from rigs.rig import Rig

TINY = Task(tiny_task.model, tiny_task.train_data, tiny_task.test_data)
QUICK = {"epsilon": 8, "rounds": 3, "steps": 2}


def replies_in(rig, **settings):
    heard = []
    rig.tamper = lambda node, reply: heard.append(reply) or reply
    rig.serve(**QUICK | settings).until()
    return heard


def excuse_of(rig, **settings):
    rig.serve(**QUICK | settings).until(lambda: rig.record_of(0).note)
    return rig.record_of(0).note


def test_a_simulation_learns_and_shows_its_epsilon_everywhere(tmp_path, monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", bytes)
    result = flare_lab.simulate(TINY, 2, 6, run=tmp_path, progress=False, epsilon=8)
    spent = [line["epsilon"] for line in result.history]
    assert spent == sorted(spent) and 7 < spent[-1] <= 8
    assert result.history[-1]["metrics"]["accuracy"] > 0.8
    assert result.history[-1]["train_loss"] is None and result.history[-1]["up_bytes"] <= 2 * 128
    status = RunReader(tmp_path).read()
    assert f"ε {spent[-1]:g}. Of at most 8" in as_text(status)
    assert f"flare_epsilon {spent[-1]}".encode() in exposition(status)
    result.export(tmp_path / "first.safetensors", round=1)
    for name, epsilon in (("model", spent[-1]), ("first", spent[0])):
        with safe_open(tmp_path / f"{name}.safetensors", "pt") as file:
            told = json.loads(file.metadata()["privacy"])
        assert told == {"epsilon": epsilon, "delta": 1e-5, "unit": "example"}


@pytest.mark.parametrize(
    ("unit", "personal", "covered"),
    [("example", ["2.*"], True), ("device", [], True), ("device", ["2.*"], False)],
)
def test_a_devices_export_names_the_limit_that_covers_it(unit, personal, covered, tmp_path):
    with Rig(tmp_path, 1, replace(TINY, personal=personal)) as rig:
        rig.boot(0, export=(export := tmp_path / "export.safetensors"))
        rig.serve(**QUICK | {"rounds": 1, "privacy_unit": unit}).until()
    with safe_open(export, "pt") as file:
        told = json.loads(file.metadata().get("privacy", "null"))
    assert told == ({"limit": 8, "delta": 1e-5, "unit": unit} if covered else None)


@pytest.mark.parametrize("unit", ["example", "device"])
def test_the_limit_that_devices_are_told_cannot_fall_below_what_is_spent(unit, tmp_path):
    terms = QUICK | {"rounds": 1, "privacy_unit": unit}
    with Rig(tmp_path, 1, TINY) as rig:
        spent = rig.serve(**terms).until().run.record["epsilon"]
        with pytest.raises(FlareError, match=f"epsilon cannot be 1: this run has spent {spent}"):
            rig.serve(**terms | {"epsilon": 1})
        assert rig.serve(**terms | {"epsilon": spent}).run.settings.epsilon == spent < 8


def test_with_only_validation_data_a_run_ends_with_nothing_scored(tmp_path):
    task = replace(TINY, test_data=None, validation_data=tiny_task.train_data)
    result = flare_lab.simulate(task, 1, run=tmp_path, progress=False, **QUICK)
    assert not any(line.get("metrics") for line in result.history)
    assert "Nothing scored yet" in as_text(RunReader(tmp_path).read())
    assert (tmp_path / "model.safetensors").exists()


def test_a_killed_simulation_replays_its_noise_and_counts_it_once(tmp_path, monkeypatch):
    def kill(record):
        if record["round"] == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("secrets.token_bytes", bytes)
    with pytest.raises(KeyboardInterrupt):
        simulate(TINY, tmp_path / "killed", Settings(**QUICK), 2, on_round=kill)
    for name in ("killed", "whole"):
        simulate(TINY, tmp_path / name, Settings(**QUICK), 2)
    killed, whole = (records(tmp_path / name)[-1] for name in ("killed", "whole"))
    assert (killed["epsilon"], killed["metrics"]) == (whole["epsilon"], whole["metrics"])


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_frames_hold_nothing_of_the_data_that_the_noise_has_not_covered(optimizer, tmp_path):
    """With noise that rounds the data away, any other way out would show as a difference."""

    def frames(name, data):
        task = replace(
            TINY,
            train_data=lambda site: data,
            validation_data=lambda site: data,
            optimizer=lambda model, site: optimizer(model.parameters(), 1e-3),
            personal=["2.*"],
        )
        with repeatable_secrets(0), drowned(), Rig(tmp_path / name, 1, task) as rig:
            heard = replies_in(rig, eval_every=1)
        for reply in heard:
            reply.ticket = 0
            if reply.HasField("status"):
                reply.status.ticket = 0
        return heard

    inputs, labels = tiny_task.points(200, 5).tensors
    one = frames("one", tiny_task.points(200, 1))
    assert sum(reply.HasField("update") for reply in one) == 3
    assert one == frames("other", TensorDataset(1000 * inputs, labels.flip(0)))


def test_noise_follows_from_no_seed_of_the_run_or_the_task(tmp_path):
    def reseeding(model, batch):
        torch.manual_seed(0)
        return TINY.loss(model, batch)

    def first_update(name):
        with Rig(tmp_path / name, 1, replace(TINY, loss=reseeding)) as rig:
            assert rig.devices[0].open_learner.args[1].trial
            return [r.update.payload for r in replies_in(rig, rounds=1) if r.update.payload]

    assert first_update("one") != first_update("other")


def test_the_ledger_is_on_disk_before_a_reply_and_a_repeated_request_is_replayed(rig, secrets):
    def on_disk(node, reply):
        if reply.update.draws:
            ledger = json.loads((rig.folder / f"device-{node}" / LEDGER).read_text())
            (stored,) = ledger["runs"].values()
            assert {int(key): n for key, n in stored.items()}.items() >= reply.update.draws.items()
            sent.append((node, reply.update.payload, reply.update.epsilon))
        return reply

    sent, rig.tamper = [], on_disk
    rig.serve(**QUICK).until(lambda: len(sent) == 3)
    rig.serve(**QUICK).until(lambda: len(sent) == 6)
    assert sorted(sent[:3]) == sorted(sent[3:])


def test_a_lost_ledger_comes_back_from_the_server_and_a_damaged_one_stops_the_device(rig, secrets):
    ledger = rig.folder / "device-0" / LEDGER
    spent = rig.serve(**QUICK).until().run.record["epsilon"]
    before = json.loads(ledger.read_text())
    ledger.write_text(ledger.read_text()[:-5])
    assert "is damaged" in rig.boot(0).answer(briefing(rig)).fatal
    for path in ledger.parent.glob("*.*"):
        path.unlink()
    rig.boot(0)
    assert "Raise --epsilon" in excuse_of(rig, rounds=5, epsilon=spent)
    assert json.loads(ledger.read_text()) == before
    assert rig.serve(**QUICK | {"rounds": 5, "epsilon": 10}).until().records()[-1]["epsilon"] > 8


def briefing(rig):
    return wire.Request(brief=rig.run.brief).SerializeToString()


def test_the_owners_limit_holds_over_all_runs(tmp_path, secrets):
    with Rig(tmp_path, 1, TINY) as rig:
        rig.boot(0, protection=Protection(3))
        assert "does not protect" in excuse_of(rig, name="plain", epsilon=None)
        assert "does not protect" in excuse_of(rig, name="device", privacy_unit="device")
        assert "--max-epsilon is 3" in excuse_of(rig, name="greedy", epsilon=3.2)
        assert "--max-epsilon is 3" in excuse_of(rig, name="loose", epsilon=2, delta=0.05)
        assert not (tmp_path / "device-0" / LEDGER).exists()
        for name in ("first", "second"):
            assert len(rig.serve(name, **QUICK | {"epsilon": 2}).until().records()) == 3
        rig.boot(0, protection=Protection(3))
        assert "--max-epsilon is 3" in excuse_of(rig, name="third", epsilon=2)


def test_a_residual_built_without_noise_does_not_enter_a_private_run(rig, secrets):
    rig.serve(rounds=2).until()
    brief = wire.Brief.FromString(rig.run.brief.SerializeToString())
    brief.settings = json.dumps(json.loads(brief.settings) | {"epsilon": 1})
    assert rig.devices[0].run.residual.values.any()
    rig.devices[0].answer(wire.Request(brief=brief).SerializeToString())
    assert not rig.devices[0].run.residual.values.any()
    with pytest.raises(FlareError, match="epsilon cannot change in mid-run"):
        rig.serve(rounds=4, epsilon=1)


def test_errors_stay_on_the_device(tmp_path, secrets, caplog):
    def fail(*_):
        raise ValueError("patient 17")

    with Rig(tmp_path, 1, TINY) as rig:
        rig.boot(0, replace(TINY, train_data=fail))
        assert excuse_of(rig) == WITHHELD_TEXT
        rig.boot(0, replace(TINY, loss=fail))
        assert "most of its examples fail" in excuse_of(rig, name="next")
    assert "patient 17" in caplog.text


class Stream(IterableDataset):
    def __len__(self):
        return 200

    def __iter__(self):
        return zip(*tiny_task.points(200, 1).tensors, strict=True)


class LowRank(nn.Module):
    """A frozen backbone with BatchNorm, an adapter on it, and a constant buffer."""

    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(20, 3), nn.BatchNorm1d(3)).requires_grad_(False).eval()
        self.down, self.up = nn.Linear(20, 4, bias=False), nn.Linear(4, 3, bias=False)
        self.register_buffer("scale", torch.tensor(2.0))
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.scale * self.up(self.down(torch.dropout(inputs, 0.1, True)))


def test_the_count_follows_data_that_grows(tmp_path, secrets):
    data = [*zip(*tiny_task.points(300, 1).tensors, strict=True)]
    with Rig(tmp_path, 1, replace(TINY, train_data=lambda site: data)) as rig:
        assert rig.serve(epsilon=8, rounds=8).until(2).record_of(0).examples in range(250, 350)
        data *= 4
        assert rig.until().record_of(0).examples in range(1000, 1400)


def test_a_regression_learns_in_any_unit(tmp_path, secrets):
    inputs = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0))
    prices = TensorDataset(inputs, 1e5 * (2 + inputs[:, :1]))
    parts = lambda site: nn.Linear(4, 1), lambda site: prices, lambda site: prices
    task = Task(*parts, loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean())
    with Rig(tmp_path, 1, task) as rig:
        lines = rig.serve(epsilon=3, rounds=30, eval_every=30).until().records()
    assert lines[-1]["metrics"]["loss"] ** 0.5 < 1e4


@pytest.mark.parametrize(
    "parts", [{"train_data": lambda site: Stream()}, {"model": lambda site: LowRank()}]
)
def test_streams_frozen_backbones_and_adapters_learn(parts, tmp_path, secrets):
    with Rig(tmp_path, 1, replace(TINY, **parts)) as rig:
        lines = rig.serve(epsilon=8, rounds=6).until().records()
    assert lines[-1]["metrics"]["accuracy"] > 0.85


def test_personal_layers_are_noised_too(tmp_path):
    blank = replace(TINY, loss=lambda model, batch: 0 * model(batch[0]).sum(), personal=["2.*"])
    for factor in (0, 1):
        with noise_scaled(factor), Rig(tmp_path / str(factor), 1, blank) as rig:
            own = rig.serve(**QUICK).until().devices[0].run.learner.weights.personal["2.weight"]
            assert own.equal(rig.run.model.weights.personal["2.weight"]) == (factor == 0)


def with_layer(layer):
    return {"model": lambda site: nn.Sequential(nn.Linear(20, 3), layer)}


@pytest.mark.parametrize(
    ("parts", "settings", "remedy"),
    [
        (with_layer(nn.BatchNorm1d(3)), {}, "'1' is a BatchNorm1d in training.*GroupNorm"),
        (with_layer(nn.BatchNorm1d(3, track_running_stats=False)), {}, "GroupNorm"),
        (with_layer(nn.BatchNorm1d(3)), {"privacy_unit": "device"}, "GroupNorm"),
        (with_layer(nn.Embedding(3, 3, max_norm=1)), {}, "max_norm"),
        ({"model": lambda site: GradSampleModule(nn.Linear(20, 3))}, {}, "the plain model"),
        ({"train_step": lambda model, batch, optimizers: 0}, {}, r"Define loss\(model, batch\)"),
        ({"test_data": None}, {"patience": 2}, "need test_data"),
        ({}, {"epsilon": None, "privacy_unit": "device"}, "nothing without --epsilon"),
    ],
)
def test_what_cannot_be_private_is_refused_with_the_remedy(parts, settings, remedy, tmp_path):
    with Rig(tmp_path, 1, replace(TINY, **parts)) as rig, pytest.raises(FlareError, match=remedy):
        rig.serve(**QUICK | settings)


def test_a_device_refuses_by_itself_too(tmp_path):
    with Rig(tmp_path, 1, TINY) as rig:
        rig.serve(nodes=[], **QUICK)
        device = rig.boot(0, replace(TINY, train_step=lambda model, batch, optimizers: 0))
        assert "train_step" in device.answer(briefing(rig)).fatal


def test_a_task_on_supernodes_is_private_and_a_flower_app_is_refused(tmp_path):
    grid = MemoryGrid(
        client_app.app, tmp_path, 1, task=tiny_task.__file__, **{"flare-max-epsilon": 8}
    )
    strategy = FlareStrategy(tiny_task.__file__, run=tmp_path / "task", status="off", **QUICK)
    assert 7 < strategy.start(grid).train_metrics_clientapp[3]["epsilon"] <= 8
    assert (tmp_path / "node-0" / LEDGER).exists()
    with pytest.raises(FlareError, match="Write it as a task"):
        arrays = ArrayRecord(nn.Linear(2, 2).state_dict())
        FlareStrategy(run=tmp_path / "app", status="off", **QUICK).start(grid, arrays)
    context = Context(1, 10, grid.nodes[10], RecordDict(), {})
    with pytest.raises(FlareError, match="--max-epsilon"):
        flare_mod(message_from_server(RecordDict(), "train", 1, 10), context, None)
