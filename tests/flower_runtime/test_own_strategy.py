"""A user's own ServerApp around FlareStrategy, under a real SuperLink."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from rigs.strategies import last_rates, task_that_notes_its_rates
from rigs.superlink import APP, PATIENCE, SuperLink

pytestmark = pytest.mark.timeout(2 * PATIENCE)

SERVER_APP = """
from pathlib import Path

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from flare_client.client_app import app

server = ServerApp()
client = app


@server.main()
def main(grid, context):
    from rigs.strategies import Delegating, Halving

    config = context.run_config
    places = {{key: config[key] for key in ("run", "fleet", "listen")}}
    strategy = Halving(config["task"], **places, min_devices=2, steps=1, deadline="10m")
    strategy.saves = Path(config["run"]) / "saves"
    {start}
"""


def submit(flower, start):
    app = flower.folder / "app"
    app.mkdir()
    shutil.copy(APP / "pyproject.toml", app)
    (app / "flare_app.py").write_text(SERVER_APP.format(start=start))
    return flower.submit(
        app, task=flower.task, run=flower.run, fleet=flower.fleet, listen=flower.address
    )


def assert_saved(flower, rounds):
    assert len(list((flower.run / "saves").iterdir())) == rounds
    last = torch.load(flower.run / "saves" / f"{rounds}.pt")
    torch.testing.assert_close(last, load_file(flower.run / "model.safetensors"), rtol=0, atol=0)


def test_a_subclass_halves_the_rate_of_two_devices_and_saves_each_round(tmp_path):
    with SuperLink(tmp_path, task_that_notes_its_rates(tmp_path)) as flower:
        flower.superlink()
        devices = [flower.device(index, 2) for index in range(2)]
        flower.wait_for(submit(flower, "strategy.start(grid, num_rounds=21)"), "is complete")
        assert [device.wait(PATIENCE) for device in devices] == [0, 0]
        assert last_rates(tmp_path / "device-1", 21) == [0.08] * 9 + [0.04] * 10 + [0.02] * 2
        assert_saved(flower, 21)


@pytest.mark.parametrize("outer", ["strategy", "Delegating(strategy)"])
def test_a_stock_supernode_follows_it_too(tmp_path, outer):
    with SuperLink(tmp_path, task_that_notes_its_rates(tmp_path)) as flower:
        flower.superlink()
        state = tmp_path / "node"
        flower.supernode("supernode", task=flower.task, flare_state=state)
        flower.device(0, 2)
        start = f"strategy.period = 2; {outer}.start(grid, ArrayRecord(), 2); strategy.close()"
        flower.wait_for(submit(flower, start), "is complete")
        assert [record["devices"] for record in flower.records()] == [2, 2]
        assert last_rates(state, 1) == last_rates(tmp_path / "device-0", 1) == [0.04]
        assert_saved(flower, 2)
