"""A run's status, and the words that the terminal has for it."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from flare_common.errors import FlareError
from flare_server.status.liveness import is_live, marked_live
from flare_server.status.page import write_report
from flare_server.status.reading import RunReader
from flare_server.status.text import as_text
from rigs.made_up_run import BEGAN, MARKUP, WEIGHTS, device, record, write_run

NOW = BEGAN + 20


@pytest.fixture
def run(tmp_path):
    lines = [record(n, metrics={"accuracy": n / 20}) for n in range(1, 11)]
    fleet = [device(1), device(2, name=MARKUP, outcome="failing", note="\x1b[2Jno\ndisk")]
    return write_run(tmp_path / "run", lines, fleet, {"rounds": 100})


def test_a_live_run(run):
    with marked_live(run):
        status = RunReader(run).read(NOW)
    assert (status["state"], status["round"], status["seconds_left"]) == ("running", 10, 180)
    assert status["traffic"] == {
        "up_bytes": 2000,
        "down_bytes": 4000,
        "updates": 20,
        "dense_bytes": 20 * 2 * 4 * WEIGHTS,
    }
    text = as_text(status)
    for words in ("50.0%. Improving", "1 in trouble", "2,667× less", "About 3 min left", MARKUP):
        assert words in text
    assert "[2Jno disk" in text and "\x1b" not in text


def test_a_run_that_nobody_holds_is_interrupted_and_shown_as_it_last_was(run):
    status = RunReader(run).read(NOW + 10**6)
    assert (status["state"], status["live"], status["seconds_left"]) == ("interrupted", False, None)
    assert status["as_of"] == BEGAN + 19
    assert "The same command resumes it" in as_text(status)


@pytest.mark.parametrize(("every", "state"), [("0s", "stalled"), ("30m", "running")])
def test_a_quiet_quarter_hour_is_a_stall_unless_rounds_are_paced(tmp_path, every, state):
    write_run(tmp_path, [record(1)], settings={"every": every})
    with marked_live(tmp_path):
        assert RunReader(tmp_path).read(NOW + 900)["state"] == state


def test_handing_out_the_final_model_is_no_stall(tmp_path):
    write_run(tmp_path, [record(1)], settings={"rounds": 1})
    with marked_live(tmp_path):
        assert "Handing out the final model" in as_text(RunReader(tmp_path).read(NOW + 900))


def test_a_reader_stuck_on_the_marker_does_not_hold_up_a_server(run):
    with marked_live(run):
        pass
    with closing(sqlite3.connect(run / "state" / "live")) as reader:
        reader.executescript("BEGIN; SELECT * FROM sqlite_master")
        assert not is_live(run)
        with marked_live(run):
            assert is_live(run)


def test_a_copy_of_a_live_run_is_not_live(run, tmp_path):
    with marked_live(run):
        assert not is_live(shutil.copytree(run, tmp_path / "copy"))


def test_a_folder_that_may_not_be_written_is_left_as_it_was(run, monkeypatch):
    before = sorted(run.rglob("*"))
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may write anywhere.
    assert RunReader(run).read()["round"] == 10
    assert sorted(run.rglob("*")) == before


def test_a_long_list_of_devices_is_cut_short(tmp_path):
    status = RunReader(write_run(tmp_path, devices=map(device, range(1, 31)))).read()
    assert as_text(status).endswith("And 10 more, which --all lists.")
    assert "device-30" in as_text(status, all_devices=True)


def test_a_folder_with_no_run_is_refused(tmp_path):
    with pytest.raises(FlareError, match="holds no run"):
        RunReader(tmp_path).read()
    assert not list(tmp_path.iterdir())


def test_a_report_that_cannot_be_written_costs_only_a_warning(run, caplog):
    (run / "report.html").mkdir()
    write_report(run)
    assert "no new report" in caplog.text


def test_the_command_prints_json_and_loads_nothing_heavy(run):
    command = "from flare_server.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", command, "status", "--run", run, "--json"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout)["devices"][0]["name"] == MARKUP
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sqlite3" in imported and not imported & {"torch", "numpy", "grpc", "flwr"}
