"""The weights that a device downloads to join mnist-cnn, by how its `model()` differs.

    python -m benchmarks.first_model_bytes

Real processes train one round on the demo's digits.
"""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from flare_lab.digits import write_digits
from rigs.deployment import Deployment

TASK = """
import os, torch
from flare_tasks import mnist_cnn
from flare_tasks.mnist_cnn import train_data

def model(site):
    torch.rand(int(os.environ.get("SPARE_DRAWS", 0)))
    return mnist_cnn.model(site)
"""
DEVICES = {
    "other kernels": {"ATEN_CPU_CAPABILITY": "default"},
    "wholly other draws": {"SPARE_DRAWS": "1"},
}


def downloaded(environment):
    with tempfile.TemporaryDirectory() as name:
        write_digits(folder := Path(name))
        (folder / "task.py").write_text(TASK)
        with Deployment(folder, folder / "task.py") as fleet:
            fleet.server("--rounds", 1, "--status", "off")
            with patch.dict(os.environ, environment):
                fleet.device(0, 1, "--data", folder)
            fleet.wait_for_round(1, 600)
            return fleet.records()[0]["down_bytes"]


if __name__ == "__main__":
    for label, environment in DEVICES.items():
        print(f"{label}: {downloaded(environment):,} B")
