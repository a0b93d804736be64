"""What status says of a run whose figures or model are not what they seem."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.simulation import simulate
from flare_server.progress import log_ending
from flare_server.status.liveness import marked_live
from flare_server.status.page import view_of
from flare_server.status.prometheus import exposition
from flare_server.status.reading import RunReader
from flare_server.status.text import as_text
from rigs.deployment import TINY_TASK
from rigs.made_up_run import BEGAN, device, record, write_run

TINY = load_task(str(TINY_TASK))
FULL = {"devices": 3, "of": 3, "examples": 900}
PART = {"devices": 1, "of": 3, "examples": 300}


def at_rate(lr):
    return replace(TINY, optimizer=lambda model, site: torch.optim.SGD(model.parameters(), lr))


def unrelated_labels(site):
    return TensorDataset(torch.randn(20_000, 20), torch.randint(3, (20_000,)))


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (at_rate(0), "every update was empty"),
        (at_rate(1e-6), "rate may be far too low"),
        (replace(TINY, train_data=unrelated_labels, test_data=None), "labels may not belong"),
        (TINY, "The run is complete"),
    ],
    ids=["rate 0", "tiny rate", "unrelated labels", "sound"],
)
def test_a_run_that_learns_nothing_ends_by_saying_so(tmp_path, caplog, task, words):
    caplog.set_level(logging.INFO)
    log_ending(tmp_path, simulate(task, tmp_path, Settings(rounds=30), 3))
    assert words in caplog.messages[-1]
    status, failed = RunReader(tmp_path).read(), task is not TINY
    assert (words in as_text(status), "Not improving" in as_text(status)) == (failed, failed)
    assert f"flare_nothing_learnt {failed:d}.0" in exposition(status).decode()


def shown(folder):
    reader = RunReader(folder)
    status = reader.read(BEGAN + 9000)
    return view_of(status, reader.history), as_text(status), exposition(status).decode()


def test_a_partial_figure_never_passes_for_a_full_one(tmp_path):
    lines = [record(n, metrics={"accuracy": 0.36}, coverage=FULL) for n in (1, 2, 3)]
    lines.append(record(4, metrics={"accuracy": 0.962}, coverage=PART))
    view, text, series = shown(write_run(tmp_path, lines))
    headline = view["headlines"][0]
    assert (headline["title"], headline["tone"]) == ("Accuracy (partial)", "warning")
    assert "only 1 of 3 devices, 300 examples" in headline["detail"]
    assert view["learning"]["trend"] != "improving" and view["learning"]["partial"] == PART
    curves = {curve["name"]: [point[3] for point in curve["points"]] for curve in view["curves"]}
    assert (curves["accuracy"], curves["accuracy (partial)"]) == ([0.36] * 3, [0.962])
    assert "accuracy 96.2% (partial)" in text
    assert 'flare_partial_evaluation{metric="accuracy"} 0.962' in series
    assert "flare_evaluation{" not in series and "flare_evaluation_devices 1.0" in series


def test_the_servers_own_figure_is_full_whoever_is_away(tmp_path):
    metrics = {"accuracy": 0.5, "validation_accuracy": 0.9}
    view, text, _ = shown(write_run(tmp_path, [record(1, metrics=metrics, coverage=PART)]))
    assert view["headlines"][0]["title"] == "Accuracy"
    assert "accuracy 50.0%, validation_accuracy 90.0% (partial)" in text


def test_a_pause_is_no_stall_and_the_devices_troubles_are_explained(tmp_path):
    fleet = [device(1, other_task=True), device(2, late=True), device(3)]
    write_run(tmp_path, [record(1)], fleet, paused=True, notice="Most devices are away.")
    with marked_live(tmp_path):
        view, text, series = shown(tmp_path)
    assert view["notices"] == [
        "Most devices are away.",
        "The task file differs from the server's on device-1.",
    ]
    assert "(paused)" in text and "--set deadline=" in text
    assert 'flare_run_state{state="paused"} 1.0' in series
    assert "flare_devices_with_other_task 1.0" in series
    assert shown(tmp_path)[0]["state"] == "interrupted"
