from dataclasses import replace

import pytest
import torch
from torch import nn

from flare_common import Site
from flare_server.storage import checkpoints
from rigs import tiny_task
from rigs.rig import Rig

WIDE = {"task": {"width": 12_000}, "steps": 1, "batch_size": 4}


def another_processor(task, tensor):
    """A task whose seeded model differs in one tensor."""

    def model(site):
        built = task.model(site)
        with torch.no_grad():
            built.get_parameter(tensor).add_(1e-6)
        return built

    return replace(task, model=model)


def test_the_same_seed_downloads_nothing(rig):
    rig.serve(rounds=3).until()
    assert not any(map(rig.blocks_sent, range(3)))


def test_only_the_tensor_that_differs_is_downloaded(rig):
    rig.boot(1, another_processor(rig.task, "2.bias"))
    rig.serve(rounds=3).until()
    assert rig.blocks_sent(1) == [3]
    assert rig.holds_the_model(1)


@pytest.mark.parametrize(("away", "by_blocks"), [(5, False), (60, True)])
def test_a_returning_device_takes_the_cheaper_way(rig, away, by_blocks):
    rig.serve(uplink="64B").until(2)
    rig.disconnect(1)
    rig.until(2 + away)
    before = rig.record_of(1).down_bytes
    rig.connect(1)
    rig.until(lambda: rig.record_of(1).counted > 2 + away)
    assert bool(rig.blocks_sent(1)) == by_blocks
    assert rig.record_of(1).down_bytes - before < min(4 * rig.run.layout.size, 128 * away) + 400


def test_a_download_resumes_where_it_broke_off_while_rounds_go_on(rig):
    late = rig.boot(2, another_processor(rig.task, "0.weight"))
    init = rig.folder / "init.pt"  # Its blocks travel whole, one to a request.
    torch.save(rig.task.seeded_model(Site(options=WIDE["task"]), 0).state_dict(), init)
    rig.serve(nodes=[0, 1], min_devices=2, init=init, **WIDE).until(2)
    rig.seconds[2] = 0.25
    rig.connect(2)
    rig.until(lambda: len(rig.blocks_sent(2)) >= 2)
    late.save()
    rig.disconnect(2)
    rig.boot(2, another_processor(rig.task, "0.weight"))
    rig.until(rig.run.round + 3).connect(2)
    rig.until(lambda: rig.record_of(2).updates)
    assert rig.blocks_sent(2) == [0, 1, 2, 3]
    assert max(request.ByteSize() for _, request in rig.requests) < 600_000


def test_a_slow_device_keeps_up_with_dense_rounds(rig):
    rig.seconds[2] = 20
    rig.serve(algorithm="fedavg", deadline="1s", **WIDE).until(1)
    rig.seconds = {0: 5, 1: 5, 2: 20}
    rig.until(22)
    assert rig.record_of(2).updates >= 2


def test_a_flipped_bit_in_a_stored_replica_heals(rig, caplog):
    rig.serve(rounds=8).until(3)
    rig.devices[1].save()
    path = rig.folder / "device-1" / "run.safetensors"
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)
    rig.boot(1)
    rig.connect(1)
    assert rig.until().holds_the_model(1)
    assert "is damaged" in caplog.text


def test_a_replica_that_has_drifted_is_repaired(rig):
    rig.serve(rounds=8).until(3)
    rig.devices[1].run.replica.write_block(1, bytes(4 * 32))
    assert rig.until().holds_the_model(1)
    assert rig.blocks_sent(1) == [1]


def test_a_power_cut_after_the_journal_forgot_clears_the_residual(rig, monkeypatch):
    monkeypatch.setattr(checkpoints, "EVERY_ROUNDS", 2)
    rig.serve(uplink="32B").until(2)
    rig.devices[1].save()
    rig.until(12)
    rig.boot(1, objection=lambda round: "it is watched")
    rig.connect(1)
    rig.until(15)
    assert not rig.devices[1].run.residual.values.any()


def test_the_next_run_reuses_the_last_ones_weights_even_once_frozen(tmp_path):
    def with_a_frozen_first_layer(site):
        model = tiny_task.model(site)
        model[0].requires_grad_(False)
        return model

    with Rig(tmp_path) as rig:
        rig.serve("b", rounds=5).until()
        rig.serve("c", rounds=2, init=tmp_path / "b" / "model.safetensors").until()
        rig.task = replace(rig.task, model=with_a_frozen_first_layer)
        for rounds in (2, 4):
            for node in range(3):
                rig.boot(node)
            rig.serve("d", rounds=rounds, init=tmp_path / "c" / "model.safetensors").until()
        assert not any(map(rig.blocks_sent, range(3)))
        assert rig.devices[0].run.replica.digest == rig.run.model.digest


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "2"}, "version '2' here"),
        ({"model": lambda site: tiny_task.model(site).double()}, "float64"),
        ({"model": lambda site: nn.Sequential(nn.Linear(20, 32))}, "lacks '2.weight'"),
    ],
)
def test_a_device_with_another_task_is_told_the_difference(rig, change, cause):
    rig.boot(2, replace(rig.task, **change))
    rig.serve(rounds=2, min_devices=2).until()
    assert cause in rig.record_of(2).note
    assert not rig.record_of(2).updates
