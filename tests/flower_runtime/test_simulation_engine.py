import importlib.util

import pytest
from safetensors.torch import load_file

from flare_client import client_app
from flare_server import FlareStrategy
from rigs.memory_grid import MemoryGrid
from rigs.superlink import PATIENCE, SuperLink

NODES, ROUNDS = 3, 4
NOTING_TASK = """
import os

from rigs import tiny_task

model, test_data = tiny_task.model, tiny_task.test_data


def train_data(site):
    if site.data:
        (site.data / str(os.getpid())).touch()
    return tiny_task.train_data(site)
"""


@pytest.mark.timeout(2 * PATIENCE)
def test_two_ray_workers_give_the_model_that_supernodes_do(tmp_path):
    assert importlib.util.find_spec("ray"), "Install flare-fl[ray]."
    (task := tmp_path / "noting.py").write_text(NOTING_TASK)
    (workers := tmp_path / "workers").mkdir()
    with SuperLink(tmp_path, task) as flower:
        flower.superlink("--simulation")
        federation = f"num-supernodes={NODES} client-resources-num-cpus=1 init-args-num-cpus=2"
        run = flower.submit_task(
            *("--federation-config", federation),
            listen="off",
            status="off",
            data=workers,
            rounds=ROUNDS,
            min_devices=NODES,
            set="deadline=3m",
        )
        flower.wait_for(run, "The run is complete")
    assert len(list(workers.iterdir())) == 2
    assert [record["devices"] for record in flower.records()] == [NODES] * ROUNDS
    # Equal only if each node's residual followed it from worker to worker.
    nodes = MemoryGrid(client_app.app, tmp_path, NODES, task=str(task))
    strategy = FlareStrategy(task, run=tmp_path / "twin", min_devices=NODES, status="off")
    twin = strategy.start(nodes, num_rounds=ROUNDS, timeout=100).arrays.to_torch_state_dict()
    model = load_file(flower.run / "model.safetensors")
    assert all(model[name].equal(twin[name]) for name in twin)
