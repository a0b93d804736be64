import csv
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from flare_common.errors import FlareError, TransientError
from flare_lab.paper import reproduction, trials
from flare_lab.paper.experiments import EXPERIMENTS
from flare_lab.paper.sparsity import growth_exponent
from tests.tasks import made_up_data

TINY = {"rounds": 2, "task.width": 0.02}
BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "accuracy" / "run.py"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return made_up_data.write_all(tmp_path_factory.mktemp("data"))


def run(name, folder, data, algorithms=("ec",), stop=None, cases=(), **overrides):
    stop = stop or threading.Event()
    choices = {"algorithms": algorithms, "cases": cases, "overrides": TINY | overrides}
    return reproduction.run_experiment(name, folder, data, stop, small=True, **choices)


def curves(folder):
    return list(csv.DictReader((folder / "curves.csv").read_text().splitlines()))


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_has_valid_settings_and_flare_beside_the_papers(name, small):
    trials = reproduction.plan(EXPERIMENTS[name], small)
    for case in EXPERIMENTS[name].cases:
        assert {t.algorithm for t in trials if t.case == case} >= {"flare", "flare-paper", "ec"}


def test_the_command_writes_curves_and_gives_flare_the_papers_bytes(tmp_path, data):
    command = [sys.executable, "-c", "from flare_lab.cli import main; main()", "paper", "CNN"]
    command += ["--small", "--rounds", "3", "--run", tmp_path, "--data", data, "--threads", "1"]
    command += ["--algorithm", "flare", "--algorithm", "flare-paper"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Run 2 of 2" in done.stderr
    assert "Round 3/3" in done.stderr
    assert (tmp_path / "summary.md").read_text() in done.stdout
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    sent = {row["algorithm"]: float(row["up_bytes"]) for row in curves(tmp_path)}
    assert sent["flare"] == pytest.approx(sent["flare-paper"], rel=0.05)


def test_an_interrupted_experiment_resumes_to_the_same_curves(tmp_path, data, monkeypatch):
    algorithms, stop, seen = ("ec", "flare-paper"), threading.Event(), []
    run("fc", tmp_path / "whole", data, algorithms, rounds=4)

    def stop_in_the_second_run(record):
        seen.append(record["round"])
        if len(seen) == 6:
            stop.set()

    monkeypatch.setattr(trials, "Progress", lambda rounds: stop_in_the_second_run)
    with pytest.raises(TransientError, match="resumes"):
        run("fc", tmp_path / "cut", data, algorithms, stop, rounds=4)
    run("fc", tmp_path / "cut", data, algorithms, rounds=4)
    assert seen == [1, 2, 3, 4, 1, 2, 3, 4]
    for cut, whole in zip(curves(tmp_path / "cut"), curves(tmp_path / "whole"), strict=True):
        assert cut == whole


def test_more_rounds_extend_a_run_and_other_settings_begin_another(tmp_path, data):
    for overrides, runs in [({}, 1), ({"rounds": 3}, 1), ({"rounds": 1}, 1), ({"steps": 2}, 2)]:
        run("fc", tmp_path, data, **overrides)
        assert len(list(tmp_path.glob("runs/*/*"))) == runs
        assert len(curves(tmp_path)) == (TINY | overrides)["rounds"]


def test_a_run_that_diverges_is_reported_and_the_rest_go_on(tmp_path, data):
    # Only fedprox reads mu, and one this large throws its weights out of range.
    summary = run("fc", tmp_path, data, ("fedprox", "ec"), mu=1e30, steps=4)
    runs = json.loads((tmp_path / "runs.json").read_text())["runs"]
    assert [entry["diverged"] for entry in runs] == [True, False]
    assert summary.count("diverged") == 1


def test_absent_devices_send_nothing(tmp_path, data):
    run("absent", tmp_path, data, cases=["3-of-10"])
    [lines] = tmp_path.glob("runs/3-of-10/*/metrics.jsonl")
    assert [json.loads(line)["devices"] for line in lines.read_text().splitlines()] == [3, 3]


def test_a_sparser_update_leaves_a_larger_residual(tmp_path, data):
    summary = run("sparsity", tmp_path, data, cases=["1%", "0.001%"])
    dense, sparse = json.loads((tmp_path / "runs.json").read_text())["runs"]
    assert 0 < dense["residual_norm"] < sparse["residual_norm"]
    assert "x in 1/δ^x" in summary
    assert (tmp_path / "sparsity.png").exists()


def test_the_fitted_exponent_of_a_square_root_law_is_a_half():
    assert growth_exponent([1e-2, 1e-4, 1e-6], [3, 30, 300]) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("name", "choices", "message"),
    [
        ("sparse", {}, "Did you mean 'sparsity'"),
        ("absent", {"cases": ["none"]}, "Choose from: 3-of-10"),
        ("fc", {"algorithms": ["ec", "fedvag"]}, "Did you mean 'fedavg'"),
    ],
)
def test_a_slip_is_named_before_anything_runs(tmp_path, data, name, choices, message):
    with pytest.raises(FlareError, match=message):
        run(name, tmp_path, data, **choices)
    assert not any(tmp_path.iterdir())


def test_the_accuracy_benchmark_tunes_the_paper_and_counts_rounds_to_its_end(tmp_path, data):
    command = [sys.executable, BENCHMARK, "--run", tmp_path, "--data", data, "--threads", "1"]
    command += ["--case", "cifar", "--case", "shakespeare", "--case", "mnist-adam", "--seed", "0"]
    command += ["--set", "rounds=1", "--set", "steps=1", "--set", "task.width=0.03"]
    command += ["--rate-factor", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("runs/cifar/flare-paper-*"))) == 2
    assert "rounds to target" in done.stdout
    assert len(curves(tmp_path)) == 9
    assert all(float(r["up_bytes"]) <= 216 for r in curves(tmp_path) if r["algorithm"] == "flare")
