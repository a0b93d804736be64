"""Kept models: small, checked whenever they are read, and only ever this run's."""

import json
import random
import shutil
from dataclasses import replace
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from torch import nn

from flare_common import Site
from flare_common.errors import DamagedFileError, FlareError
from flare_server.exporting.export import export
from flare_server.storage.first_model import load_init
from flare_server.storage.kept_models import KeptModels
from flare_server.storage.model_file import ModelFile
from rigs import tiny_task

BASE_BYTES = 4 * 1000 * 1000
SETTINGS = {"eval_every": 1, "steps": 1}


class Adapted(nn.Module):
    """A large frozen table, tied to a second name, beside a small trained part with buffers."""

    def __init__(self, site=None):
        super().__init__()
        self.table = self.alias = nn.Parameter(torch.randn(1000, 1000), requires_grad=False)
        self.odd = nn.Parameter(torch.randn(3).bfloat16(), requires_grad=False)
        self.head = nn.Sequential(nn.BatchNorm1d(20), nn.Linear(20, 3))

    def forward(self, inputs):
        return self.head(inputs @ self.table[:20, :20]) + self.odd


@pytest.fixture
def rig(rig):
    rig.task = replace(rig.task, model=Adapted)
    for node in rig.devices:
        rig.boot(node)
    return rig


def copies_of_the_base(rig):
    return sum(p.stat().st_size for p in rig.run.folder.rglob("*") if p.is_file()) // BASE_BYTES


@torch.no_grad()
def loss_of(path, load=load_model):
    load(model := Adapted().eval(), path)
    inputs, labels = tiny_task.test_data(Site()).tensors
    return pytest.approx(nn.functional.cross_entropy(model(inputs), labels).item(), rel=1e-5)


def exported(rig, round):
    export(rig.run.folder, rig.folder / "exported", str(round))
    return loss_of(rig.folder / "exported")


def reported(rig, round):
    return rig.records()[round - 1]["metrics"]["loss"]


def through(rig, round):
    """Until that round is evaluated."""
    return rig.until(lambda: round in rig.run.kept.rounds())


def flip(path, at=-5):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-8])


def test_the_folder_holds_the_base_once_and_every_model_exports_whole(rig):
    def check():
        assert copies_of_the_base(rig) == 1
        for round in filter(None, rig.run.kept.rounds()):
            assert exported(rig, round) == reported(rig, round)
            assert loss_of(rig.run.kept.path(round), load_init) == reported(rig, round)

    through(rig.serve(rounds=9, **SETTINGS), 4)
    check()
    rig.stop()
    check()
    through(rig.serve(rounds=9, **SETTINGS), 7)
    check()
    rig.until()
    check()
    assert loss_of(rig.run.kept.published) == reported(rig, 9)


@pytest.mark.parametrize("lose", [flip, cut, lambda path: path.unlink()])
def test_a_lost_base_is_refused_by_export_and_made_again_by_the_run(rig, lose):
    lose(rig.serve(rounds=2, **SETTINGS).until().run.kept.published)
    with pytest.raises(FlareError, match=r"frozen weights.*Start the run again"):
        exported(rig, 1)
    rig.serve(rounds=2, **SETTINGS).until()
    assert exported(rig, 1) == reported(rig, 1)


def test_a_run_resumes_with_its_own_base_when_the_task_makes_another(rig):
    through(rig.serve(**SETTINGS), 2).stop()
    seeds = count(1)

    def unrepeatable(site):
        torch.manual_seed(next(seeds))
        return Adapted()

    rig.task = replace(rig.task, model=unrepeatable)
    rig.serve(rounds=3, **SETTINGS).until().run.kept.published.unlink()
    assert exported(rig, 2) == reported(rig, 2)
    rig.run.kept.base.path.unlink()
    with pytest.raises(FlareError, match=r"frozen weights.*put that file back"):
        rig.serve(rounds=3, **SETTINGS)


def test_a_base_from_init_outlasts_the_published_model(rig):
    first = rig.serve("first", rounds=1, seed=1).until().run.kept
    rig.serve("second", rounds=1, seed=1, init=first.published).until()
    assert copies_of_the_base(rig) == 1
    rig.serve("third", rounds=1, seed=2, init=first.path(1)).until().run.kept.published.unlink()
    assert exported(rig, 1) == reported(rig, 1)


@pytest.mark.parametrize("spoil", [flip, cut, lambda path: flip(path, 60)])
def test_a_damaged_model_is_refused_or_made_again_wherever_it_is_read(rig, spoil):
    kept = rig.serve(rounds=3, **SETTINGS).until().run.kept
    for round in (2, 3):
        spoil(kept.path(round))
    with pytest.raises(FlareError, match=r"round-2.safetensors is damaged.*Choose --round"):
        exported(rig, 2)
    with pytest.raises(FlareError, match="damaged"):
        load_init(Adapted(), kept.path(2))
    assert exported(rig, "latest") == reported(rig, 3)
    spoil(kept.published)
    with pytest.raises(FlareError, match="damaged"):
        exported(rig, "latest")
    with pytest.raises(FlareError, match="damaged"):
        load_init(Adapted(), kept.published)
    rig.serve(rounds=3, **SETTINGS).until()
    assert loss_of(kept.published) == reported(rig, 3)


def test_a_model_damaged_just_before_it_is_published_is_made_again(rig):
    through(rig.serve(**SETTINGS), 3)
    flip(rig.run.kept.path(3))
    assert loss_of(rig.stop().run.kept.published) == reported(rig, 3)


def test_thinning_does_not_keep_a_damaged_best_in_place_of_a_sound_one(rig):
    kept = rig.serve(best="loss", **SETTINGS).until(5).run.kept
    flip(kept.path(worst := kept.ranking().best.round))
    rig.until(9)
    assert worst not in kept.rounds()
    assert exported(rig, "best") == max(reported(rig, r) for r in kept.rounds() if r)


def test_thinning_never_lowers_the_coverage_that_the_best_must_have(tmp_path):
    kept = KeptModels(tmp_path)
    for round in range(1, 30):
        devices, accuracy = {3: (100, 0.5), 4: (96, 0.6)}.get(round, (92, 0.9))
        coverage = {"devices": devices, "of": 100, "examples": devices}
        facts = {"metrics": json.dumps({"accuracy": accuracy}), "coverage": json.dumps(coverage)}
        kept.keep(round, {"weight": torch.ones(1)}, facts)
    assert kept.ranking().best.round == 4


def test_no_flipped_bit_of_a_file_goes_unnoticed(rig):
    path, draw = rig.serve(rounds=1).until().run.kept.path(1), random.Random(0)
    whole, tensors = path.read_bytes(), {k: v.clone() for k, v in load_file(path).items()}
    with ModelFile(path) as file:
        metadata = file.metadata
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :])
        try:
            with ModelFile(path) as file:
                file.check()
        except DamagedFileError:
            continue
        assert file.metadata == metadata
        torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


def test_rounds_that_a_backup_takes_back_are_never_exported_or_published(rig):
    folder = through(rig.serve(**SETTINGS), 2).stop().run.folder
    rig.serve("elsewhere", nodes=[])
    shutil.copytree(folder / "state", rig.folder / "backup")
    rig.serve(rounds=5, **SETTINGS).until().serve("elsewhere", nodes=[])
    shutil.copytree(rig.folder / "backup", folder / "state", dirs_exist_ok=True)
    assert export(folder, rig.folder / "exported").startswith("round 2")
    kept = rig.serve(rounds=3, **SETTINGS).run.kept
    assert max(kept.rounds()) == 2
    assert not kept.published.exists()
    assert exported(rig, "latest") == reported(rig, 2)
    assert loss_of(rig.until().run.kept.published) == reported(rig, 3)


def test_a_model_of_another_run_or_another_history_is_set_aside(rig):
    other = rig.serve("other", rounds=2, **SETTINGS).until().run.kept
    kept = rig.serve(**SETTINGS).until(4).stop().run.kept
    shutil.copy(other.path(2), kept.path(2))
    shutil.copy(other.published, kept.published)
    with ModelFile(kept.path(3)) as file:
        kept.keep(3, load_file(kept.path(3)), file.metadata | {"digest": "1"})
    assert rig.serve(**SETTINGS).run.kept.rounds() == [0, 1, 4]
    assert not kept.published.exists()


def test_init_from_a_kept_model_that_has_left_its_folder_needs_the_same_base(rig):
    moved = shutil.copy(rig.serve(rounds=1).until().run.kept.path(1), rig.folder / "moved")
    load_init(model := rig.task.seeded_model(Site(), 0), moved)
    assert model.head[1].weight.equal(load_file(moved)["head.1.weight"])
    with pytest.raises(FlareError, match="frozen weights"):
        load_init(Adapted(), moved)
    with pytest.raises(FlareError, match="does not fit"):
        load_init(tiny_task.model(Site()), moved)


def test_a_whole_model_with_no_checksums_still_exports(tmp_path):
    (tmp_path / "models").mkdir()
    tensors = {"a": torch.randn(3).half(), "b": torch.randn(2).double(), "c": torch.empty(0)}
    save_file(tensors, tmp_path / "models/round-5.safetensors", {"metrics": '{"loss": 2}'})
    assert export(tmp_path, tmp_path / "out", "best") == "round 5 (loss 2)"
    torch.testing.assert_close(load_file(tmp_path / "out"), tensors, rtol=0, atol=0)
