import json
from importlib.metadata import entry_points

import pytest

from flare_common.algorithms import BUILT_IN
from flare_common.console.config import combine
from flare_common.settings import Settings
from flare_common.task import ENTRY_POINTS, load_task
from flare_lab.simulation import simulate
from tests.tasks import made_up_data

TASKS = sorted(e.name for e in entry_points(group=ENTRY_POINTS) if e.dist.name == "flare-fl")
QUICK = {"rounds": 3, "steps": 1, "batch_size": 20, "density": 0.05, "uplink": "1kB"}
SMALLER = {
    "cifar": {"task.width": 1 / 16},
    "mnist": {"task.width": 1 / 16},
    "shakespeare": {"task.width": 1 / 64, "task.examples": 500, "task.test_examples": 101},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return made_up_data.write_all(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("algorithm", BUILT_IN)
@pytest.mark.parametrize("name", TASKS)
def test_every_task_trains_under_every_algorithm(tmp_path, data, name, algorithm):
    task, smaller = load_task(name), SMALLER[name.partition("-")[0]]
    # The paper's τ would swamp the gradients of a model this narrow.
    chosen = {"algorithm": algorithm, "tau": 1e-4}
    assert simulate(
        task, tmp_path, combine(Settings, task.settings, QUICK, smaller, chosen), 2, data
    )
    first, _, last = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert last["devices"] == 2
    assert last["metrics"]["loss"] < first["metrics"]["loss"]
    assert "accuracy" in last["metrics"]
