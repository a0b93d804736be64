"""Run folders after a restore, a flipped bit or a kill during a write."""

import shutil
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from flare_common.errors import FlareError
from flare_common.site import Site
from flare_server.status.reading import RunReader
from flare_server.storage import checkpoints
from flare_server.storage.journal import journal_path
from rigs import tiny_task
from rigs.deployment import Deployment, same_weights
from rigs.rig import Rig


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data)


def crash(rig):
    """Leave the folder as a kill would, with the journal's write-ahead log in it."""
    shutil.copytree(rig.run.folder, rig.folder / "killed")
    rig.__exit__()
    shutil.rmtree(rig.run.folder)
    (rig.folder / "killed").rename(rig.run.folder)


@pytest.mark.parametrize("every", [7, 1000])
@pytest.mark.parametrize("backed_up_live", [False, True])
@pytest.mark.parametrize("crashed", [False, True])
def test_a_backup_copied_over_a_later_folder_is_all_that_counts(
    rig, monkeypatch, every, backed_up_live, crashed
):
    monkeypatch.setattr(checkpoints, "EVERY_ROUNDS", every)
    folder = rig.serve(eval_every=5).until(20).stop().run.folder
    at_20 = rig.run.model.replica.values.clone()
    if not backed_up_live:
        rig.__exit__()
    shutil.copytree(folder, rig.folder / "backup")
    rig.serve(eval_every=5).until(60).stop()
    crash(rig) if crashed else rig.__exit__()
    shutil.copytree(rig.folder / "backup", folder, dirs_exist_ok=True)

    assert rig.serve(eval_every=5, rounds=30).run.model.replica.values.equal(at_20)
    assert [line["round"] for line in rig.until().records()] == [*range(1, 31)]
    published = load_file(folder / "model.safetensors")
    flat = torch.cat([published[spec.name].ravel() for spec in rig.run.layout.trained])
    assert flat.equal(rig.run.model.replica.values)
    assert rig.serve(eval_every=5, rounds=30).run.round == 30


def test_a_crash_alone_loses_no_round_of_the_write_ahead_log(rig):
    for round in (3, 6):
        crash(rig.serve().until(round))
        assert rig.serve(nodes=[]).run.round == round


def test_a_real_server_is_killed_and_restored(tmp_path):
    with Deployment(tmp_path) as fleet:
        export = tmp_path / "export.safetensors"
        fleet.device(0, 1, "--stay", "--export", export)
        assert fleet.server("--rounds", 20).wait(120) == 0
        shutil.copytree(fleet.run, tmp_path / "backup")
        server = fleet.server("--every", "20ms", "--set", "eval_every=5")
        fleet.wait_for_round(60)
        server.kill()
        server.wait()
        shutil.copytree(tmp_path / "backup", fleet.run, dirs_exist_ok=True)
        assert fleet.server("--rounds", 30).wait(120) == 0
        assert len(fleet.records()) == 30
        assert same_weights(export, fleet.run / "model.safetensors")


@pytest.mark.parametrize("damage", [b"x", b"\0" * 40, b"\xff\n\xfe"])
def test_a_damaged_line_of_metrics_costs_only_itself(rig, monkeypatch, damage):
    monkeypatch.setattr(checkpoints, "EVERY_ROUNDS", 10)
    path = rig.serve().until(35).run.folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    lines[4] = damage + lines[4][len(damage) :]
    path.write_bytes(b"".join(lines))
    rig.serve()
    assert path.read_bytes() == b"".join(lines)


@pytest.mark.parametrize("init", ["none", "kept", "deleted"])
def test_a_young_run_outlasts_a_flipped_bit_in_its_first_checkpoint(rig, init):
    first = rig.folder / "first.safetensors"
    save_file(tiny_task.model(Site()).state_dict(), first)
    settings = {} if init == "none" else {"init": first}
    model = rig.serve(**settings).until(8).run.model
    flip_a_bit(rig.run.folder / "state" / "snapshot-0.safetensors")
    if init == "deleted":
        first.unlink()
    resumed = rig.serve().run.model
    assert resumed.replica.values.equal(model.replica.values)
    assert (resumed.aggregator.residual == model.aggregator.residual).all()


def test_damaged_first_buffers_are_made_again_or_refused(tmp_path):
    def model(site):
        made = nn.Linear(20, 3)
        made.register_buffer("prototype", torch.rand(50))
        return made

    with Rig(tmp_path, task=replace(Rig(tmp_path).task, model=model)) as rig:
        digest = rig.serve().until(3).run.model.digest
        flip_a_bit(origin := rig.run.folder / "state" / "origin.safetensors")
        assert rig.serve().run.model.digest == digest
        flip_a_bit(origin)
        rig.task = replace(rig.task, model=lambda site: (torch.rand(1), model(site))[1])
        with pytest.raises(FlareError, match=r"origin\.safetensors is damaged"):
            rig.serve()


@pytest.mark.parametrize(
    "change",
    [
        "facts SET value = substr(value, 9) WHERE key = 'settings'",
        "facts SET value = replace(value, 'steps', 'stXps') WHERE key = 'settings'",
        "facts SET value = replace(value, '128B', '12?B') WHERE key = 'settings'",
        "facts SET value = CAST(x'22ff22' AS TEXT) WHERE key = 'task'",
        "facts SET value = '\"0g\"' WHERE key = 'layout'",
        "facts SET value = '\"ffff\"' WHERE key = 'layout'",
        "facts SET value = '\"00\"' WHERE key = 'origin'",
        "facts SET value = '[]' WHERE key = 'forgotten'",
        "records SET record = '{\"rou' WHERE round = 2",
    ],
)
def test_a_garbled_journal_gets_a_clear_error(rig, change):
    rig.serve().until(3).__exit__()
    with closing(sqlite3.connect(journal_path(rig.run.folder))) as journal, journal:
        journal.execute(f"UPDATE {change}")
    with pytest.raises(FlareError, match=r"journal\.sqlite is damaged"):
        rig.serve()
    if "settings" in change:
        with pytest.raises(FlareError, match="is damaged"):
            RunReader(rig.run.folder).read()


def test_what_a_kill_leaves_of_a_write_is_cleaned_up(rig):
    folder = rig.serve().until(2).run.folder
    places = folder / "state", folder / "models"
    for place in places:
        (place / ".tmpAb3dE9").write_bytes(b"half")
        (place / ".round-9.safetensors.draft").write_bytes(b"half")
        (place / ".round-9.safetensors.drafts").mkdir()
        (place / ".round-9.safetensors.drafts" / ".tmp123456").write_bytes(b"half")
    rig.serve()
    assert not [path for place in places for path in place.glob(".*")]


def test_the_journal_is_private_even_if_it_was_not(rig):
    journal = journal_path(rig.serve().until(1).run.folder)
    journal.chmod(0o644)
    files = list(journal_path(rig.serve().until(2).run.folder).parent.glob("journal*"))
    assert len(files) == 3
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
