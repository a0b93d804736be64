"""Every algorithm still takes the path that was recorded for it, bit for bit.

After a change that is meant to move one, record them again:
`python -m tests.trajectories.test_trajectories > tests/trajectories/recorded.json`
"""

import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from flare_common.algorithms import BUILT_IN
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.simulation import simulate
from rigs.deployment import TINY_TASK, records

# Vector instructions round differently, so the recording uses those that every x86 processor has.
PORTABLE = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "1"}
ROUNDS = 70


def with_norm(site):
    layers = nn.Linear(20, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 3)
    return nn.Sequential(*layers)


def adam(model, site):
    return torch.optim.Adam(model.parameters(), 0.003)


def momentum(model, site):
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=1e-3)


CASES = {name: ({"algorithm": name}, {}, 1) for name in BUILT_IN} | {
    "flare with adam": ({}, {"optimizer": adam}, 1),
    "flare with batchnorm": ({"clip": 1}, {"model": with_norm, "optimizer": momentum}, 1),
    "flare with absence": ({"uplink": "400B"}, {}, 0.5),
    "flare, stretched": ({"uplink": "16B", "steps": 8, "task": {"width": 256}}, {}, 1),
    "flare-paper with a sample": ({"algorithm": "flare-paper", "sample": 0.5}, {}, 1),
}


def trajectory(settings, parts, presence):
    """Each tenth round's loss and bytes, and a hash of the last model."""
    task = replace(load_task(str(TINY_TASK)), **parts)
    usual = {"rounds": ROUNDS, "uplink": "48B", "task": {"width": 64}}
    with tempfile.TemporaryDirectory() as name:
        run = Path(name)
        simulate(task, run, Settings(**usual | settings), 4, presence=presence)
        tensors, lines = load_file(run / "model.safetensors"), records(run)
    model = hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors)))
    steps = [f"{r['train_loss']} {r['up_bytes']} {r['down_bytes']}" for r in lines[9::10]]
    return [*steps, model.hexdigest()[:16]]


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="recorded on x86 Linux"
)
def test_no_algorithm_has_drifted():
    here = Path(__file__)
    command = [sys.executable, "-m", "tests.trajectories.test_trajectories"]
    found = json.loads(subprocess.check_output(command, cwd=here.parents[2]))
    assert found == json.loads(here.with_name("recorded.json").read_text())


if __name__ == "__main__":
    if not PORTABLE.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | PORTABLE)
    print(json.dumps({name: trajectory(*case) for name, case in CASES.items()}, indent=1))
