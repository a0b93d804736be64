import shutil
import sqlite3
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from flare_common.algorithms import BUILT_IN
from flare_common.errors import FlareError, TransientError
from flare_common.settings import Settings
from flare_server.storage import checkpoints
from flare_server.storage.journal import Journal, journal_path
from flare_server.storage.opening import open_run
from rigs.rig import Rig


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(checkpoints, "EVERY_ROUNDS", 5)


def final_model(rig):
    return {k: v.tolist() for k, v in load_file(rig.run.folder / "model.safetensors").items()}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("algorithm", BUILT_IN)
def test_server_crashes_change_no_bit(algorithm, tmp_path):
    settings = {"rounds": 14, "algorithm": algorithm, "density": 0.02}
    with Rig(tmp_path / "calm") as calm, Rig(tmp_path / "shaken") as shaken:
        calm.serve(**settings).until()
        for round in (1, 4, 5, 8, 13, None):
            shaken.serve(**settings).until(round)
        assert final_model(shaken) == final_model(calm)
        assert [line["round"] for line in shaken.records()] == [*range(1, 15)]


def test_more_rounds_carry_on_where_the_run_ended(tmp_path):
    with Rig(tmp_path / "once") as once, Rig(tmp_path / "twice") as twice:
        once.serve(rounds=12).until()
        twice.serve(rounds=7).until()
        for node in range(3):
            twice.boot(node)
        assert final_model(twice.serve(rounds=12).until()) == final_model(once)


def test_a_run_cut_short_to_where_it_stands_is_evaluated_there(rig):
    rig.serve().until(7)
    lines = rig.serve(rounds=7).until().records()
    assert len(lines) == 7
    assert "accuracy" in lines[-1]["metrics"]


def test_a_complete_run_exits_at_once(rig):
    rig.serve(rounds=3).until()
    rig.run.save()
    ended = rig.now
    assert rig.serve(nodes=[], rounds=3).until().now == ended


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 1}, "seed"),
        ({"algorithm": "ec"}, "algorithm"),
        ({"task": {"width": 8}}, "task"),
        ({"init": "other.safetensors"}, "init"),
        ({"rounds": 1}, "rounds"),
    ],
)
def test_a_setting_that_cannot_change_is_named(rig, change, name):
    rig.serve().until(2)
    with pytest.raises(FlareError, match=f"^{name} cannot"):
        rig.serve(**change)


def test_a_changed_task_version_is_refused(rig):
    rig.serve().until(2)
    rig.task = replace(rig.task, version="2")
    with pytest.raises(FlareError, match="version cannot change"):
        rig.serve()


def test_changes_of_budget_rate_and_steps_reach_devices_and_are_recorded(rig):
    rig.serve().until(3)
    lines = rig.serve(uplink="20B", lr=0.05, steps=2).until(5).records()
    changed = {"steps": 2, "lr": 0.05, "uplink": "20B", "downlink": "40B"}
    assert lines[3]["changed"].items() >= changed.items()
    assert 0 < lines[3]["up_bytes"] <= 60
    assert rig.devices[0].run.settings.steps == 2


def test_a_torn_or_lost_end_of_the_metrics_is_rewritten(rig):
    before = rig.serve().until(9).records()
    path = rig.run.folder / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-200] + b"\0" * 50)
    assert rig.serve().records() == before


def test_a_damaged_snapshot_falls_back_on_the_one_before(rig):
    model = rig.serve().until(12).run.model.replica.values.clone()
    flip_a_bit(rig.run.folder / "state" / "snapshot-10.safetensors")
    assert rig.serve().run.model.replica.values.equal(model)
    for checkpoint in rig.run.folder.glob("state/snapshot-*.safetensors"):
        flip_a_bit(checkpoint)
    with pytest.raises(FlareError, match=r"snapshot-5\.safetensors is damaged"):
        rig.serve()


def test_falling_back_on_round_zero_keeps_nothing_of_the_damaged_snapshot(tmp_path):
    with Rig(tmp_path / "calm") as calm, Rig(tmp_path / "shaken") as shaken:
        calm.serve(rounds=14).until()
        shaken.serve(rounds=14).until(7)
        state = shaken.run.folder / "state"
        assert load_file(state / "snapshot-0.safetensors").keys() == {"weights"}
        flip_a_bit(state / "snapshot-5.safetensors")
        assert final_model(shaken.serve(rounds=14).until()) == final_model(calm)


def test_a_damaged_delta_is_never_a_silent_wrong_model(rig):
    rig.serve().until(13)
    with sqlite3.connect(journal_path(rig.run.folder)) as journal:
        journal.execute("UPDATE rounds SET delta = x'' WHERE round = 12")
    with pytest.raises(FlareError, match="does not replay"):
        rig.serve()


def test_a_damaged_or_missing_journal_is_named_and_the_results_are_left(rig):
    before = rig.serve(rounds=3).until().records()
    rig.__exit__()
    journal_path(rig.run.folder).write_bytes(b"rubbish" * 1000)
    with pytest.raises(FlareError, match=r"journal\.sqlite is damaged"):
        rig.serve()
    journal_path(rig.run.folder).unlink()
    with pytest.raises(FlareError, match="not their journal"):
        rig.serve()
    assert rig.records() == before


def test_a_full_disk_stops_the_run_and_loses_nothing(rig):
    rig.serve(rounds=40, algorithm="fedavg").until(2)
    database = rig.run.journal._db
    database.execute(
        f"PRAGMA max_page_count = {database.execute('PRAGMA page_count').fetchone()[0]}"
    )
    with pytest.raises(TransientError, match="disk is full"):
        rig.until()
    lines = rig.serve(rounds=40, algorithm="fedavg").until().records()
    assert [line["round"] for line in lines] == [*range(1, 41)]


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    with sqlite3.connect(tmp_path / "journal") as journal:
        journal.execute("PRAGMA user_version = 99")
    with pytest.raises(FlareError, match="Upgrade"):
        Journal(tmp_path / "journal")


def test_a_second_process_is_kept_out_of_the_folder(rig):
    rig.serve()
    with pytest.raises(FlareError, match="Another process"):
        open_run(rig.run.folder, rig.task, Settings()).__enter__()


def test_a_folder_restored_from_a_backup_is_not_mixed_with_what_came_after(rig, tmp_path, caplog):
    rig.serve(rounds=3).until()
    rig.__exit__()
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    rig.serve(rounds=9).until()
    rig.serve("backup", rounds=12, lr=0.01).until()
    assert caplog.text.count("back at an earlier round") == 3
    assert all(map(rig.holds_the_model, range(3)))


def test_disk_use_is_bounded(rig):
    def usage():
        rig.run.journal._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        paths = [*rig.run.folder.glob("state/*.*"), *rig.run.folder.glob("models/*")]
        return sum(path.stat().st_size for path in paths)

    rig.serve(eval_every=5, steps=1).until(60)
    early = usage()
    rig.until(300)
    assert usage() < 1.1 * early
    assert rig.run.kept.ranking().best.round in rig.run.kept.rounds()
    assert rig.run.kept.rounds()[-1] == 300


def test_a_new_interval_of_evaluation_leaves_written_lines_alone(rig):
    before = rig.serve().until(7).records()
    assert rig.serve(eval_every=7).until(8).records()[:7] == before
