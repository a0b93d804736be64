"""What a device downloads to begin with, and that only random weights are changed for it."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from flare_common import Site
from flare_common.model.rounding import round_to
from flare_common.protocol.brief import grids_in
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_server.storage import opening
from rigs import tiny_task

WIDE = {"task": {"width": 2000}, "steps": 1}


def with_model(task, change):
    def model(site):
        with torch.no_grad():
            change(built := tiny_task.model(site))
        return built

    return replace(task, model=model)


def draws_otherwise(model):
    for parameter in model.parameters():
        nn.init.trunc_normal_(parameter, std=0.02)


def sent_to(rig, node):
    return sum(b.ByteSize() for to, sent in rig.requests if to == node for b in sent.blocks)


def test_other_kernels_build_the_same_mnist_model(tmp_path):
    code = (
        "import sys, flare_common.task as t, safetensors.torch as s;"
        "s.save_model(t.load_task('mnist-cnn').seeded_model(t.Site(), 0), sys.argv[1])"
    )
    plain_kernels = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", code, tmp_path / "theirs"], env=plain_kernels, check=True)
    theirs = load_file(tmp_path / "theirs")
    with opening.open_run(tmp_path / "run", load_task("mnist-cnn"), Settings()) as run:
        flat = torch.cat([theirs[spec.name].flatten() for spec in run.layout.trained])
        round_to(grids_in(run.brief, run.layout), flat, run.layout)
        assert flat.equal(run.model.replica.values)
        assert sum(grid.ByteSize() for grid in run.brief.grids.values()) < 100


@pytest.mark.parametrize("joins_after", [0, 5])
def test_a_device_that_draws_otherwise_pays_under_a_byte_a_weight(rig, joins_after):
    rig.boot(2, with_model(rig.task, draws_otherwise))
    rig.serve(nodes=[0, 1], min_devices=2, **WIDE)
    if joins_after:
        rig.until(joins_after)
    rig.connect(2)
    rig.until(lambda: rig.record_of(2).updates)
    assert 0 < sent_to(rig, 2) < rig.run.layout.size
    assert not sent_to(rig, 1)


def test_pretrained_weights_stay_exact_beside_a_random_head(rig):
    pretrained = torch.randn(2000, tiny_task.FEATURES)
    rig.task = with_model(rig.task, lambda model: model[0].weight.copy_(pretrained))
    first = rig.serve(nodes=[], **WIDE).run.model.loaded().model
    assert first[0].weight.equal(pretrained)
    assert len(first[2].weight.unique()) < 128


def test_init_stays_exact(rig):
    given = tiny_task.model(Site(options=WIDE["task"])).state_dict()
    save_file(given, path := rig.folder / "init.safetensors")
    first = rig.serve(nodes=[], init=path, **WIDE).run.model.loaded().exported()
    assert all(first[name].equal(given[name]) for name in given)


@pytest.mark.parametrize("began_unrounded", [False, True])
def test_a_resumed_run_keeps_the_start_that_it_had(rig, monkeypatch, began_unrounded):
    with monkeypatch.context() as patched:
        if began_unrounded:  # As every run of 0.1.0 did.
            patched.setattr(opening, "choose_grids", lambda *_: {})
        rig.serve(nodes=[0, 1], min_devices=2, **WIDE).until(3)
    for checkpoint in rig.run.folder.rglob("snapshot-*"):
        checkpoint.unlink()
    rig.serve(rounds=6, **WIDE).until()
    assert bool(rig.run.brief.grids) != began_unrounded
    assert all(map(rig.holds_the_model, range(3)))
    assert not any(map(rig.blocks_sent, range(3)))
