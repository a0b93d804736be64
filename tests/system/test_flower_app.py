"""A Flower app on real `flare-client --app` processes, over the gateway with TLS."""

from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file

from flare_server import FlareStrategy, GatewayGrid
from rigs import tiny_app
from rigs.deployment import Deployment, wait_until
from rigs.memory_grid import MemoryGrid

ROOT = Path(__file__).parents[2]
RUN_CONFIG = {"steps": tiny_app.STEPS}


def test_one_device_serves_flowers_fedavg_and_then_flare_beside_a_node(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    torch.manual_seed(0)
    first, config = ArrayRecord(tiny_app.network().state_dict()), ConfigRecord({"lr": 0.05})
    alone = FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)
    nodes = MemoryGrid(tiny_app.app, tmp_path, 1, RUN_CONFIG)
    export = tmp_path / "export.safetensors"
    with Deployment(tmp_path, task=None) as fleet:
        device = fleet.device(0, 1, "--app", "rigs.tiny_app:app", "--stay", "--export", export)
        with GatewayGrid(fleet.address, fleet=fleet.fleet, run_config=RUN_CONFIG) as grid:
            (node,) = wait_until(grid.get_node_ids)
            result = alone.start(grid, first, 2, train_config=config)
            empty = [Message(RecordDict(), to, "train") for to in (node, node + 1)]
            failed, absent = grid.send_and_receive(empty)
            grid.push_messages(empty[1:])
            assert len(grid.pull_messages()) == 1 and not grid.pull_messages()
        assert "KeyError" in failed.error.reason and "not connected" in absent.error.reason
        expected = alone.start(nodes, first, 2, train_config=config).arrays
        torch.testing.assert_close(
            result.arrays.to_torch_state_dict(), expected.to_torch_state_dict()
        )

        result = FlareStrategy(
            run=fleet.run,
            listen=fleet.address,
            fleet=fleet.fleet,
            status="off",
            run_config=RUN_CONFIG,
            min_devices=2,
        ).start(nodes, first, 4, timeout=100, train_config=config)
        assert [record["devices"] for record in fleet.records()] == [2] * 4
        accuracy = tiny_app.score(tiny_app.loaded(result.arrays))
        assert result.evaluate_metrics_clientapp[4]["accuracy"] == pytest.approx(accuracy)
        exported = load_file(export)
        assert all(t.equal(exported[k]) for k, t in result.arrays.to_torch_state_dict().items())

        with GatewayGrid(fleet.address, fleet=fleet.fleet) as grid:
            (node,) = wait_until(grid.get_node_ids)
            device.kill()
            (reply,) = grid.send_and_receive([Message(RecordDict(), node, "query")], timeout=100)
        assert reply.has_error()
