"""A server whose evaluation is slow, on the real clock."""

import random
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, load_model, save_model

from flare_common.site import Site
from flare_server.exporting.export import export
from flare_server.rounds import scoring
from flare_server.rounds.coordinator import Coordinator
from rigs import tiny_task
from rigs.deployment import TINY_TASK, Deployment, wait_until


@pytest.fixture
def held(rig, monkeypatch):
    """A run whose evaluations end only once the event is set."""
    release = threading.Event()

    def metrics(model, batch):
        release.wait()
        return {"accuracy": 0.5, "bias": model[2].bias[0]}

    monkeypatch.setattr("flare_server.rounds.evaluating.QUICK", 0)
    rig.task = replace(rig.task, metrics=metrics)
    rig.serve(nodes=[], rounds=12, eval_every=4)
    rig.server = Coordinator(rig.run, lambda: rig.now, scores_beside=True)
    for node in rig.devices:
        rig.connect(node)
    yield release
    release.set()
    rig.server.scorer.close()


def test_rounds_go_on_and_each_figure_reaches_its_own_line_and_model(rig, held):
    assert not any("metrics" in line for line in rig.until(12).records())
    assert len(rig.records()) == 11
    held.set()
    lines = rig.until().records()
    assert [line["round"] for line in lines if "metrics" in line] == [4, 8, 12]
    for round in (4, 8, 12):
        export(rig.run.folder, rig.folder / "exported", str(round))
        load_model(model := tiny_task.model(Site()), rig.folder / "exported")
        bias = torch.tensor(lines[round - 1]["metrics"]["bias"])
        torch.testing.assert_close(bias, model[2].bias[0].detach())
    assert rig.serve(rounds=12, eval_every=4).records() == lines


def test_evaluations_that_pile_up_give_way_to_the_newest(rig, held, monkeypatch):
    rig.until(5)
    wait_until(rig.server.scorer._waiting.empty)
    rig.until(12)
    monkeypatch.setattr(scoring, "LONGEST_WAIT", 0)
    held.set()
    assert [line["round"] for line in rig.until().records() if line.get("metrics")] == [4, 12]


def test_a_thread_that_draws_during_evaluations_does_not_get_the_same_each_time(rig):
    draws = {}

    def metrics(model, batch):
        if hasattr(rig, "run"):
            draws.setdefault(rig.run.round, random.random())
        return {}

    rig.task = replace(rig.task, metrics=metrics)
    rig.serve(rounds=5, eval_every=1).until()
    assert len({draws[round] for round in range(2, 6)}) == 4


def test_a_real_server_goes_on_beside_a_minute_of_scoring_and_stops_promptly(tmp_path):
    task = tmp_path / "slow.py"
    slow = "def metrics(model, batch):\n    import time; time.sleep(6); return {'accuracy': 1}"
    task.write_text(f"{TINY_TASK.read_text()}\n{slow}\n")
    with Deployment(tmp_path, task) as fleet:
        server = fleet.server("--set", "eval_every=5", "--every", "20ms")
        fleet.device(0, 1)
        fleet.wait_for_round(40)
        assert not any("metrics" in line for line in fleet.records())
        server.send_signal(signal.SIGTERM)
        asked = time.monotonic()
        assert server.wait(60) == 0
        assert time.monotonic() - asked < 30  # Scoring alone would take longer.
        assert (fleet.run / "model.safetensors").exists()


def test_a_run_from_init_publishes_the_personal_tensors_that_it_scored(rig):
    save_model(first := tiny_task.model(Site()), init := rig.folder / "init.safetensors")
    rig.task = replace(
        rig.task, personal=["2.*"], metrics=lambda model, batch: {"bias": model[2].bias[0]}
    )
    for node in rig.devices:
        rig.boot(node)
    made = rig.task.seeded_model(Site(), 0)[2].bias
    assert not made.equal(first[2].bias)
    for rounds in (2, 4):
        rig.serve(nodes=[], rounds=rounds, init=init)
        rig.server = Coordinator(rig.run, lambda: rig.now, scores_beside=True)
        for node in rig.devices:
            rig.connect(node)
        scored = rig.until().records()[-1]["metrics"]["bias"]
        rig.server.scorer.close()
        assert scored == pytest.approx(made[0].item())
        assert load_file(rig.run.folder / "model.safetensors")["2.bias"].equal(made)
