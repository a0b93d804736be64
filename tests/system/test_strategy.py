"""A subclass and a wrapper of FlareStrategy, with real `flare-client` processes."""

import torch
from flwr.app import ArrayRecord
from safetensors.torch import load_file

from flare_server import FlareStrategy
from rigs.deployment import Deployment, same_weights
from rigs.memory_grid import MemoryGrid
from rigs.strategies import Delegating, Halving, last_rates, task_that_notes_its_rates


def test_devices_follow_a_subclass_and_then_a_wrapper(tmp_path):
    with Deployment(tmp_path, task_that_notes_its_rates(tmp_path)) as fleet:
        export = tmp_path / "export.safetensors"
        fleet.device(0, 2, "--stay")
        fleet.device(1, 2, "--stay", "--export", export)
        options = {"listen": fleet.address, "fleet": fleet.fleet, "status": "off"}
        options |= {"min_devices": 2, "steps": 1, "deadline": "2m"}

        halving = Halving(fleet.task, run=fleet.run, **options)
        halving.saves = tmp_path / "saves"
        halving.start(num_rounds=21)
        for device in ("device-0", "device-1"):
            assert last_rates(tmp_path / device, 21) == [0.08] * 9 + [0.04] * 10 + [0.02] * 2
        saved = [torch.load(halving.saves / f"{round}.pt") for round in range(1, 22)]
        assert len({str(arrays["2.weight"].tolist()) for arrays in saved}) == 21
        published = load_file(fleet.run / "model.safetensors")
        torch.testing.assert_close(saved[-1], published, rtol=0, atol=0)

        inner = FlareStrategy(fleet.task, run=tmp_path / "wrapped", **options)
        result = Delegating(inner).start(MemoryGrid(None, tmp_path, 0), ArrayRecord(), 5)
        inner.close()
        assert [metrics["devices"] for metrics in result.train_metrics_clientapp.values()] == [
            2
        ] * 5
        assert same_weights(export, tmp_path / "wrapped" / "model.safetensors")
