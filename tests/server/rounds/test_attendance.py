"""Fleets whose devices hold different labels, and are slow, away or broken."""

import math
import random
from dataclasses import replace

import pytest
from safetensors.torch import load_model
from torch.utils.data import Subset

from flare_common.site import Site
from rigs import tiny_task
from rigs.rig import Rig


def own_label(site):
    points = tiny_task.points(600, 1 + site.index)
    return Subset(points, (points.tensors[1] == site.index % 3).nonzero()[:100, 0].tolist())


@pytest.fixture
def skewed(tmp_path):
    task = replace(Rig(tmp_path).task, train_data=own_label, validation_data=own_label)
    with Rig(tmp_path, task=replace(task, test_data=None)) as rig:
        yield rig


def true_accuracy(path):
    model = tiny_task.model(Site())
    load_model(model, path)
    examples = [example for index in range(3) for example in own_label(Site(index=index))]
    return sum(int(model(x).argmax() == y) for x, y in examples) / len(examples)


def away(rig, nodes, until):
    for node in nodes:
        rig.devices[node].objection = lambda round: "it is night" if rig.now < until else ""


@pytest.mark.parametrize("seconds", [2, 40])
def test_a_slow_device_is_in_every_figure_and_in_the_model_or_the_remedy_is_named(
    skewed, seconds, caplog
):
    skewed.seconds = {0: 0.01, 1: 0.01, 2: seconds}
    lines = skewed.serve(rounds=60).until().records()
    whole = {"devices": 3, "of": 3, "examples": 300}
    assert [line["coverage"] for line in lines if "metrics" in line] == [whole] * 10
    truth = true_accuracy(skewed.run.folder / "model.safetensors")
    assert lines[-1]["metrics"]["accuracy"] == pytest.approx(truth)
    if seconds == 2:
        assert skewed.record_of(2).updates == 60 and truth > 0.9
    else:
        assert skewed.record_of(2).late and "--set deadline=81s" in caplog.text


def test_a_figure_that_lacks_devices_says_so(skewed):
    skewed.serve(rounds=20, absence="0s").until(lambda: len(skewed.records()) == 10)
    away(skewed, [1, 2], math.inf)
    assert skewed.until().records()[-1]["coverage"] == {"devices": 1, "of": 3, "examples": 100}


def test_rounds_pause_while_most_devices_reboot(skewed, caplog):
    skewed.serve(rounds=60).until(40)
    for node in (1, 2):
        skewed.devices[node].save()
        skewed.disconnect(node)
    paused_at = skewed.until(lambda: skewed.now > 200).run.round
    assert paused_at <= 41 and skewed.run.journal.facts.paused
    assert "1 of the usual 3" in caplog.text
    for node in (1, 2):
        skewed.boot(node)
        skewed.connect(node)
        skewed.until(lambda node=node: len(skewed.server.poller.polls.arrivals) != node)
        skewed.now += 5
    assert {line["devices"] for line in skewed.until().records()} == {3}
    assert true_accuracy(skewed.run.folder / "model.safetensors") > 0.9
    assert not skewed.run.journal.facts.paused


@pytest.mark.parametrize(("settings", "wait"), [({}, 600), ({"every": "30m"}, 18_000)])
def test_a_fleet_that_has_shrunk_for_good_goes_on_after_the_stated_time(skewed, settings, wait):
    left = skewed.serve(rounds=20, **settings).until(10).now
    for node in (1, 2):
        skewed.disconnect(node)
    skewed.until(12)
    assert wait <= skewed.now - left <= 1.4 * wait
    assert skewed.until().records()[-1]["coverage"] == {"devices": 1, "of": 3, "examples": 100}


def test_a_pause_outlasts_a_restart_of_the_server(skewed):
    skewed.serve(rounds=20).until(10)
    assert skewed.serve(nodes=[0], rounds=20).until(lambda: skewed.now > 500).run.round == 10


def test_revoking_most_devices_is_no_collapse(skewed):
    skewed.serve(rounds=20).until(10)
    skewed.revoke(1)
    skewed.revoke(2)
    assert skewed.until().now < 20


@pytest.mark.parametrize("sample", [1, 0.3])
def test_low_attendance_all_along_is_no_collapse(tmp_path, caplog, sample):
    with Rig(tmp_path, devices=10) as rig:
        draw = random.Random(0)
        for device in rig.devices.values():
            device.objection = lambda round: "absent" if sample == 1 and draw.random() > 0.3 else ""
        rig.serve(rounds=100, steps=1, sample=sample).until()
    assert "paused" not in caplog.text


@pytest.mark.parametrize("from_round", [0, 5])
@pytest.mark.parametrize("has_counted", [False, True])
def test_a_device_with_nans_cannot_end_a_run_while_the_others_are_away(
    rig, from_round, has_counted
):
    broken = replace(rig.task, loss=lambda model, batch: model(batch[0]).sum() * math.nan)
    if not has_counted:
        rig.boot(2, broken)
    rig.serve(nodes=None if from_round else [], rounds=10, min_devices=1)
    rig.until(from_round or (lambda: True))
    for node in (0, 1):
        rig.disconnect(node)
    rig.boot(2, broken)
    rig.connect(2)
    rig.until(lambda: rig.now > 300)
    for node in (0, 1):
        rig.connect(node)
    assert rig.until().run.complete
