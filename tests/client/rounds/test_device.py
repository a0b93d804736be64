import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from flare_client.assembly import owners_objection, share_of_threads
from flare_client.rounds import residual
from flare_client.rounds.run_state import DELTA_SAMPLE
from flare_client.training.data import LATEST_RELOAD, SOONEST_RELOAD, FreshData
from flare_client.training.learner import SittingOut
from flare_common import codec
from flare_common.codec.payload import Noted
from flare_common.errors import TransientError
from flare_common.model.entries import Entries
from flare_common.protocol.wire import round_pb2 as wire


def test_a_repeated_round_is_answered_with_the_same_bytes_even_after_a_restart(rig):
    payloads = []

    def note(node, reply):
        if node == 0 and reply.HasField("update"):
            payloads.append(reply.update.payload)
        return reply

    rig.tamper = note
    rig.serve().until(3)
    rig.devices[0].save()
    rig.boot(0, replace(rig.task, train_data=None))
    rig.serve().until(4)
    assert payloads[3] == payloads[4] != payloads[2]


@pytest.mark.parametrize(("budget", "sampled"), [(200, False), (10_000, True)])
def test_a_restarted_device_makes_the_same_update_of_the_last_delta(budget, sampled, rig):
    rig.serve(task={"width": 4096}, uplink="20B", steps=1, eval_every=100).until(1)
    device, size = rig.devices[0], rig.run.layout.size
    draw, count = np.random.default_rng(0), 3 * DELTA_SAMPLE
    candidates = draw.permutation(size)[:count], np.float32(draw.choice([-0.01, 0.01], count))
    payload, delta = codec.encode_within(*candidates, size, budget, note=0.75)
    device.run.follow(wire.Request(round=device.run.replica.round + 1, deltas=[payload]), None)
    device.save()
    restarted = rig.boot(0)
    restarted.answer(wire.Request(brief=rig.run.brief).SerializeToString())

    for sample in (device.run.last_delta, restarted.run.last_delta):
        assert sample.note == 0.75 and len(sample) <= DELTA_SAMPLE
        assert (len(sample) < len(delta)) == sampled
        assert abs(sample.values).sum() == pytest.approx(abs(delta.values).sum(), rel=1e-3)
    before, after = (each.run.next_update(each.run.compressor) for each in (device, restarted))
    assert before == after and isinstance(codec.decode(after.payload, size), Noted)


def test_a_device_that_was_away_gives_way_to_every_delta_that_it_missed(rig):
    rig.serve().until(1)
    run = rig.devices[0].run
    run.residual.values.fill_(1)
    against = codec.encode_floats(Entries(np.array([3]), np.float32([-1])), run.layout.size)
    run.follow(wire.Request(round=run.replica.round + 2, deltas=[against] * 2), None)
    assert run.residual.values[2:5].tolist() == pytest.approx([1, 0.6**2, 1])


@pytest.mark.parametrize("shared", [False, True])
def test_a_round_starts_from_the_replica_and_copies_it_only_if_need_be(rig, monkeypatch, shared):
    runs = [device.run for device in rig.serve(eval_every=100).until(1).devices.values()]
    run, weights = runs[0], runs[0].learner.weights
    if shared:
        runs[1].learner.weights.share(weights)
    delta = codec.encode_floats(Entries(np.array([3]), np.float32([0.5])), run.layout.size)
    dense = codec.encode_floats(Entries(None, np.ones(run.layout.size, "f")), run.layout.size)
    copies, load, train = [], weights.flat.copy_, run.learner.train

    def checked(*arguments):
        assert weights.flat.equal(run.replica.values)
        return train(*arguments)

    def follow(run, payload):
        run.follow(wire.Request(round=run.replica.round + 1, deltas=[payload]), None)

    def score():
        run.load_model()
        weights.flat[0] += 1  # As an embedding's max_norm would.

    def sit_out():
        with pytest.raises(SittingOut), monkeypatch.context() as patch:
            patch.setattr(run.learner, "_check_sound", Mock(side_effect=SittingOut))
            run.next_update(run.compressor)

    def another_trains():
        follow(runs[1], dense)
        runs[1].next_update(runs[1].compressor)

    monkeypatch.setattr(run.learner, "train", checked)
    weights.flat.copy_ = lambda values: copies.append(1) or load(values)
    run.next_update(run.compressor)
    for event, needs_a_copy in [
        (lambda: None, False),
        (lambda: follow(run, delta), False),
        (lambda: follow(run, dense), True),
        (lambda: run.write_block(1, bytes(4 * 32), None), True),
        (score, True),
        (sit_out, True),
        (another_trains, shared),
    ]:
        event()
        follow(run, delta)
        copies.clear()
        run.next_update(run.compressor)
        assert len(copies) == needs_a_copy


def test_state_is_written_on_the_interval_and_not_every_round(rig):
    rig.seconds = dict.fromkeys(range(3), 60)
    path = rig.folder / "device-0" / "run.safetensors"
    rig.serve().until(4)
    assert not path.exists()
    rig.until(10)
    assert path.stat().st_mode & 0o077 == 0


def test_a_disk_that_cannot_be_written_does_not_stop_training(rig, caplog):
    (rig.folder / "blocked").touch()
    rig.boot(0, export=rig.folder / "blocked" / "model.safetensors")
    assert rig.serve().until(3).records()[-1]["devices"] == 3
    assert "Training goes on" in caplog.text


def test_the_export_follows_the_run_and_ends_as_its_model(rig):
    export = rig.folder / "current.safetensors"
    rig.boot(0, export=export)
    rig.serve(rounds=6, every="1m").until(4)
    with safe_open(export, "pt") as file:
        assert file.metadata()["round"] == "3"
    rig.until()
    final = load_file(rig.run.folder / "model.safetensors")
    assert all(tensor.equal(final[name]) for name, tensor in load_file(export).items())


def test_a_round_that_comes_again_with_other_weights_is_exported_again(rig):
    device = rig.boot(0, export=(export := rig.folder / "current.safetensors"))
    rig.serve(rounds=1).until()
    shutil.copytree(rig.run.folder, rig.folder / "backup")
    rig.serve(rounds=2).until()
    before = load_file(export)
    rig.serve("backup", nodes=[1, 2], rounds=2, min_devices=2).until()
    rig.serve("backup", rounds=2).until()
    assert device.run.replica.round == 2
    final = load_file(rig.run.folder / "model.safetensors")
    assert all(tensor.equal(final[name]) for name, tensor in load_file(export).items())
    assert not before["2.weight"].equal(final["2.weight"])


def test_another_protocol_version_says_which_end_to_upgrade(rig):
    greeting = wire.Request(greeting=wire.Greeting(version=99))
    assert "on this device" in rig.devices[0].answer(greeting.SerializeToString()).fatal


@pytest.mark.parametrize(("load_seconds", "wait"), [(0, SOONEST_RELOAD), (1, 100), (90, 600)])
@pytest.mark.parametrize("sharers", [1, 100])
def test_data_is_read_again_within_the_stated_interval(load_seconds, wait, sharers):
    now, loads = 0, 0

    def load():
        nonlocal now, loads
        now, loads = now + load_seconds, loads + 1
        return [loads]

    data, seen = FreshData(load, lambda: now, sharers), []
    for now in (0, sharers * wait - 1, sharers * wait):  # noqa: B007
        with data.reading() as examples:
            seen += examples
    assert seen == [1, 1, 2]
    assert wait <= LATEST_RELOAD


def test_the_owners_command_decides():
    assert owners_objection("true") == owners_objection(None) == ""
    assert "exited with 3" in owners_objection("exit 3")


def test_an_export_that_cannot_be_written_warns_once_and_fails_only_on_closing(rig, caplog):
    (rig.folder / "blocked").touch()
    device = rig.boot(0, export=rig.folder / "blocked" / "model.safetensors")
    rig.serve(rounds=3, every="1m").until()
    assert rig.record_of(0).finished == 3
    assert device.store.brief() == rig.run.brief
    assert caplog.text.count("Training goes on") == 1
    with pytest.raises(TransientError, match="Cannot write"):
        device.close()


def test_closing_brings_the_export_up_to_date(rig):
    export = rig.folder / "current.safetensors"
    device = rig.boot(0, export=export)
    rig.serve().until(5)
    device.close()
    with safe_open(export, "pt") as file:
        assert file.metadata()["round"] == "5"


@pytest.mark.parametrize(("away", "harmless"), [(0, False), (5000, True)])
def test_a_residual_fades_while_its_device_is_away(rig, away, harmless):
    run = rig.serve().until(2).devices[0].run
    run.residual.values.fill_(100)
    run.replica.round += away
    update = run.next_update(run.compressor)
    largest = abs(codec.decode(update.payload, run.layout.size).values).max()
    assert (largest < 1 and update.loss < 2) == harmless


@pytest.mark.parametrize(("large", "exact"), [(10**6, range(1, 22)), (0, [1, 10, 20])])
def test_only_a_large_residuals_norm_is_not_measured_every_round(rig, monkeypatch, large, exact):
    monkeypatch.setattr(residual, "LARGE", large)
    rounds = []

    def note(node, reply):
        if node == 0 and reply.HasField("update"):
            held = rig.devices[0].run.residual
            if reply.update.residual_norm == pytest.approx(held.values.norm().item(), rel=1e-5):
                rounds.append(held.trained)
        return reply

    rig.tamper = note
    rig.serve(rounds=21).until()
    assert rounds == list(exact)


@pytest.mark.parametrize("clean", [True, False])
def test_a_device_says_when_it_has_lost_unsent_work(rig, caplog, clean):
    rig.serve().until(2).devices[0].save()
    rig.until(6).disconnect(0)
    if clean:
        rig.devices[0].close()
    rig.boot(0)
    rig.connect(0)
    rig.until(9)
    assert caplog.text.count("saved nothing after round 3") == (not clean)


@pytest.mark.parametrize(
    ("server", "devices", "threads"),
    [
        ("127.0.0.1:9092", 10, 1),
        ("localhost", 4, 2),
        ("[::1]:9092", 2, 4),
        ("localhost", 1, None),
        ("fl.example.org", 10, None),
    ],
)
def test_devices_beside_their_server_share_its_cores(server, devices, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert share_of_threads(server, devices) == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert share_of_threads(server, devices) is None
