import json
import re

import pytest

from flare_common.errors import FlareError
from flare_lab import simulate
from flare_server.status.reading import RunReader
from rigs.deployment import TINY_TASK


def run(folder, rounds=4, **settings):
    return simulate(TINY_TASK, 2, rounds, run=folder, progress=False, **settings)


def test_a_pace_is_reported_and_not_waited_for(tmp_path):
    paced, plain = run(tmp_path / "paced", every="30m"), run(tmp_path / "plain")
    assert [line["planned_seconds"] for line in paced.history] == [1800, 3600, 5400, 7200]
    assert "planned_seconds" not in plain.history[-1]
    assert paced.history[0]["train_loss"] < 0.9 * plain.history[0]["train_loss"]
    assert RunReader(paced.folder).read()["settings"]["train_for"] is None


def test_a_plan_repeats_across_a_resume_and_reaches_the_report(tmp_path):
    whole = run(tmp_path / "whole", plan="5MB")
    run(tmp_path / "cut", 2, plan="5MB")
    cut = run(tmp_path / "cut", plan="5MB")
    for key in ("planned_seconds", "carrier_bytes", "train_loss"):
        assert [line[key] for line in cut.history] == [line[key] for line in whole.history]
    last = whole.history[-1]
    data = re.search(r'id="data"[^>]*>(.*?)</script>', (whole.folder / "report.html").read_text())
    (view,) = json.loads(data[1])["runs"]
    (curve,) = (curve for curve in view["curves"] if curve["name"] == "accuracy")
    assert curve["points"][-1][4:] == [last["planned_seconds"], last["carrier_bytes"]]
    assert (view["plan"]["most_used"], view["plan"]["estimated"]) == (last["carrier_bytes"], True)


def test_a_plan_must_hold_the_weights_that_devices_cannot_build(tmp_path):
    wide = {"options": {"width": 4000}, "plan": "300kB"}
    seeded = run(tmp_path / "seeded", 1, **wide)
    with pytest.raises(FlareError, match=r"too small: .* 4\d\d kB to join \+ 4 rounds"):
        run(tmp_path / "given", 1, init=seeded.folder / "model.safetensors", **wide)


def test_ten_times_the_plan_learns_the_same_in_a_tenth_of_the_time(tmp_path):
    small, large = (run(tmp_path / plan, 2, plan=plan).history[-1] for plan in ("500kB", "5MB"))
    assert small["metrics"] == large["metrics"]
    assert small["planned_seconds"] / large["planned_seconds"] == pytest.approx(10, rel=0.02)
