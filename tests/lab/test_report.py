import json
import threading

import pytest

from flare_common.errors import FlareError
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.report import MOST_RUNS, write_comparison
from flare_lab.simulation import simulate
from rigs.deployment import TINY_TASK, records
from rigs.made_up_run import record, write_run


def runs_in(path):
    data = path.read_text().partition('type="application/json">')[2].partition("</script>")[0]
    return json.loads(data)["runs"]


def test_a_simulation_has_a_report_when_stopped_and_when_complete(tmp_path):
    task, settings, stop = load_task(str(TINY_TASK)), Settings(rounds=6), threading.Event()
    simulate(task, tmp_path, settings, 2, stop=stop, on_round=lambda record: stop.set())
    assert runs_in(tmp_path / "report.html")[0]["state"] == "stopped"
    simulate(task, tmp_path, settings, 2)
    (run,) = runs_in(tmp_path / "report.html")
    assert (run["state"], run["round"], run["device_states"]) == ("complete", 6, {"finished": 2})
    assert run["traffic"]["up_bytes"] == sum(line["up_bytes"] for line in records(tmp_path))
    assert run["metrics"] == records(tmp_path)[-1]["metrics"]


def test_runs_of_one_name_are_told_apart_and_each_is_shown_once(tmp_path):
    a, b = (write_run(tmp_path / side / "run", [record(1)]) for side in "ab")
    runs = runs_in(write_comparison([a, b, a], tmp_path / "both.html"))
    assert [run["name"] for run in runs] == ["a/run", "b/run"]


def test_refusals(tmp_path):
    run = write_run(tmp_path / "run", [record(1)])
    with pytest.raises(FlareError, match="nowhere holds no run"):
        write_comparison([run, tmp_path / "nowhere"], tmp_path / "out.html")
    with pytest.raises(FlareError, match=r"\.html file"):
        write_comparison([run], run / "metrics.jsonl")
    with pytest.raises(FlareError, match=f"up to {MOST_RUNS}"):
        write_comparison([tmp_path / str(n) for n in range(MOST_RUNS + 1)])
