"""Fleets that are idle, dead, faulty or huge, in every phase of a run."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from flare_common.errors import FlareError, TransientError
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.storage.roster import DeviceRecord
from flare_server.transport import Joined, Received
from rigs import tiny_task
from rigs.rig import Rig


def round_in(path):
    with safe_open(path, "pt") as file:
        return int(file.metadata()["round"])


def with_batchnorm(rig):
    def model(site):
        return nn.Sequential(nn.BatchNorm1d(20), nn.Linear(20, 3))

    rig.task = replace(rig.task, model=model)
    for node in rig.devices:
        rig.boot(node)


def nan_loss(task):
    return replace(task, loss=lambda model, batch: model(batch[0]).sum() * math.nan)


def test_a_dead_device_does_not_keep_those_who_sat_out_from_being_asked_again(rig):
    rig.serve(rounds=3, every="30m").until(1)
    for node in (0, 1):
        rig.devices[node].objection = lambda round: "it is night" if rig.now < 3000 else ""
    lines = rig.serve(nodes=[0, 1], rounds=3, every="30m").until().records()
    assert [line["devices"] for line in lines] == [3, 2, 2]


@pytest.mark.parametrize("hung", range(3))
def test_a_sample_that_hangs_in_the_first_round_is_drawn_again(rig, hung):
    rig.serve(rounds=2, sample=0.3).until(lambda: rig.now > 0.25)
    rig.seconds[hung] = 1e8
    rig.until(2)
    assert rig.now < 400


def test_a_paced_round_waits_for_a_device_that_is_being_greeted(rig):
    rig.serve(rounds=2, every="30m").until(1)
    rig.now, rig.seconds[2] = 1799, 5
    rig.connect(2)
    assert rig.until().records()[-1]["devices"] == 3


def test_devices_that_a_paced_round_leaves_out_are_told_to_rest(rig):
    rested = []

    def noting(node, answer, frame):
        told = answer(frame)
        rested.extend([node] * (told.rest > 1790))
        return told

    for node, device in rig.devices.items():
        device.answer = partial(noting, node, device.answer)
    rig.serve(rounds=3, every="30m", sample=0.3).until(2)
    assert sorted(rested) == [0, 0, 1, 1, 2, 2]
    assert [line["devices"] for line in rig.until().records()] == [1, 1, 1]


def test_a_device_that_is_seldom_sampled_still_exports_a_model_with_buffers(rig):
    with_batchnorm(rig)
    exports = [rig.folder / f"{node}.safetensors" for node in range(3)]
    for node, export in enumerate(exports):
        rig.boot(node, export=export)
    rig.serve(sample=0.3, eval_every=5).until(7)
    kept = load_file(rig.run.kept.path(5))
    for export in exports:
        torch.testing.assert_close(load_file(export), kept, rtol=0, atol=0)


def test_one_faulty_device_does_not_end_a_run_while_the_others_sit_out(rig):
    rig.serve(rounds=4).until(2)
    rig.boot(2, nan_loss(rig.task))
    rig.connect(2)
    for node in (0, 1):
        rig.devices[node].objection = lambda round: "it is night" if rig.now < 600 else ""
    assert rig.until().run.complete


@pytest.mark.parametrize("sample", [1, 0.3])
def test_a_fleet_that_all_diverges_ends_the_run(rig, sample):
    for node in range(3):
        rig.boot(node, nan_loss(rig.task))
    with pytest.raises(FlareError, match="diverged in round 1"):
        rig.serve(sample=sample).until()


def test_an_exploded_model_is_left_neither_by_the_end_nor_by_a_stop_after_resuming(rig):
    def exploding(node, reply):
        if reply.HasField("update") and rig.run.round >= 4:
            reply.update.loss = 1e9
        return reply

    rig.task, rig.tamper = replace(rig.task, test_data=None), exploding
    with pytest.raises(FlareError, match="diverged"):
        rig.serve(eval_every=2).until()
    assert round_in(rig.run.folder / "model.safetensors") == 4
    rig.serve(eval_every=2).until(17).stop()
    assert round_in(rig.run.folder / "model.safetensors") == 4


def test_a_run_that_explodes_in_its_last_round_is_not_complete(rig):
    def exploding(node, reply):
        if reply.HasField("update") and rig.run.round == 5:
            reply.update.loss = 1e9
        return reply

    rig.task, rig.tamper = replace(rig.task, test_data=None), exploding
    with pytest.raises(FlareError, match="diverged in round 6"):
        rig.serve(rounds=6, eval_every=2).until()
    assert round_in(rig.run.folder / "model.safetensors") == 4


def test_a_task_file_that_differs_is_recorded_for_the_device_and_on_resuming(rig):
    rig.serve().until(2)
    rig.task = replace(rig.task, digest="0badc0de")
    rig.boot(0)
    assert rig.serve().until(3).records()[-1]["changed"] == {"task_file": "0badc0de"}
    assert [rig.record_of(node).other_task for node in range(3)] == [False, True, True]


def test_a_metric_that_is_undefined_does_not_make_the_untrained_model_the_best(rig):
    rig.task = replace(rig.task, metrics=lambda model, batch: {"accuracy": 1, "rare": math.nan})
    assert rig.serve(rounds=2).until().run.kept.ranking().best.round == 2


def test_a_stop_leaves_the_newest_model_with_its_own_buffers(tmp_path):
    with Rig(tmp_path / "stopped") as stopped, Rig(tmp_path / "ended") as ended:
        with_batchnorm(stopped)
        with_batchnorm(ended)
        stopped.serve().until(7).stop()
        ended.serve(rounds=7).until()
        models = [load_file(rig.run.folder / "model.safetensors") for rig in (stopped, ended)]
        torch.testing.assert_close(*models, rtol=0, atol=0)


def test_a_stop_is_quick_and_says_so_if_no_device_gives_buffers(rig, caplog):
    with_batchnorm(rig)
    rig.serve(eval_every=5).until(7)
    rig.seconds, began = dict.fromkeys(range(3), 1e8), rig.now
    assert rig.stop().now - began < 5
    assert round_in(rig.run.folder / "model.safetensors") == 5
    assert "round 5's, not round 7's" in caplog.text


def test_a_stop_at_any_step_changes_nothing_of_the_final_model(tmp_path):
    models = []
    for name, stops in {"calm": 0, "stopped": 12}.items():
        with Rig(tmp_path / name) as rig:
            rig.task = replace(rig.task, validation_data=lambda site: tiny_task.points(4, 0))
            with_batchnorm(rig)
            for steps in range(stops):
                countdown = iter([False] * steps + [True])
                rig.serve(rounds=6, eval_every=2).until(countdown.__next__).stop()
            lines = rig.serve(rounds=6, eval_every=2).until().records()
            assert ["metrics" in line for line in lines] == [False, True] * 3
            models.append(load_file(rig.run.folder / "model.safetensors"))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_the_final_buffers_may_take_longer_than_any_deadline(rig):
    with_batchnorm(rig)
    rig.serve(rounds=2).until(1)
    rig.until(lambda: rig.server.poller.polls.arrivals)
    rig.seconds = dict.fromkeys(range(3), 1000)
    rig.until(lambda: (rig.run.complete and not rig.server.reporter.behind) or rig.now > 3000)
    assert ["metrics" in line for line in rig.records()] == [True, True]


def test_a_device_that_joins_during_evaluation_or_the_finish_gets_the_model(rig):
    with_batchnorm(rig)
    rig.seconds[0] = 5
    rig.serve(nodes=[0], min_devices=1, rounds=2).until(2).connect(1)
    rig.until(lambda: not rig.server.reporter.behind).connect(2)
    assert all(map(rig.until().holds_the_model, range(3)))


def test_a_device_that_crashes_whenever_it_joins_does_not_hold_the_server(rig):
    rig.serve(nodes=[0, 1], min_devices=2, rounds=1).until(1)
    while not rig.server.done:
        assert rig.now < 300
        rig.server.step([Joined(2, "2", "looping")])
        rig.now += 10


def test_rounds_in_which_every_update_is_empty_go_by(rig):
    for node in range(3):
        rig.boot(node, replace(rig.task, loss=lambda model, batch: model(batch[0]).sum() * 0))
    first = rig.serve(rounds=3).run.model.replica.values.clone()
    assert rig.until().run.model.replica.values.equal(first)


def test_a_staying_device_sits_out_a_run_it_cannot_join_and_joins_the_next(rig):
    device, own = rig.boot(2, stay=True), rig.task
    rig.task = replace(own, version="2")
    for node in (0, 1):
        rig.boot(node)
    rig.serve("foreign", min_devices=2, rounds=60, steps=1).until()
    assert "version '2'" in rig.record_of(2).note
    asked = [request for node, request in rig.requests if node == 2]
    assert len(asked) < 10
    assert sum(request.HasField("brief") for request in asked) == 1
    assert not device.answer(asked[-1].SerializeToString()).fatal
    rig.task = own
    assert rig.serve(nodes=[2], min_devices=1, rounds=2).until().holds_the_model(2)


def test_a_changed_setting_is_recorded_though_the_server_restarts_before_a_round(rig):
    rig.serve().until(2)
    rig.serve(steps=2)
    lines = rig.serve(steps=2).until(4).records()
    assert [line.get("changed") for line in lines] == [None, None, {"steps": 2}, None]


def test_a_damaged_final_model_is_made_again(rig):
    with_batchnorm(rig)
    before = load_file(rig.serve(rounds=2).until().run.folder / "model.safetensors")
    rig.run.kept.path(2).write_bytes(b"rubbish")
    after = load_file(rig.serve(rounds=2).until().run.folder / "model.safetensors")
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert [line["round"] for line in rig.records()] == [1, 2]


def test_another_runs_models_are_not_taken_for_this_ones(rig):
    rig.serve(rounds=2).until()
    (rig.folder / "second").mkdir()
    (rig.run.folder / "models").rename(rig.folder / "second" / "models")
    with pytest.raises(FlareError, match="not their journal"):
        rig.serve("second")


def test_paths_that_cannot_be_written_are_named(rig):
    (rig.folder / "blocked" / "metrics.jsonl").mkdir(parents=True)
    with pytest.raises(TransientError, match=r"Cannot write .*metrics\.jsonl"):
        rig.serve("blocked")


def test_an_event_costs_no_pass_over_the_fleet(rig, monkeypatch):
    """Counts how often devices are looked up, from gathering to the finish."""
    size, lookups = 300, 0

    def counting(device):
        nonlocal lookups
        lookups += 1
        return id(device) >> 4

    monkeypatch.setattr(DeviceRecord, "__hash__", counting)
    server = rig.serve(nodes=[], min_devices=size, rounds=1).server
    events = [Joined(node, str(node), str(node)) for node in range(size)]
    for event in events:
        rig.now += 0.001
        for node, frame in server.step([event]):
            request = wire.Request.FromString(frame)
            outcome = {
                "greeting": {"status": wire.Status(whole=True)},
                "train": {"update": wire.Update(examples=1)},
                "finish": {"done": wire.Empty()},
            }[request.WhichOneof("job")]
            reply = wire.Reply(ticket=request.ticket, **outcome)
            events.append(Received(node, reply.SerializeToString()))
    assert server.done
    assert lookups < 100 * size
