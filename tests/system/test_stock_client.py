"""A client that protoc and the manual make, against the real server."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from flare_server.fleet.register import Fleet
from rigs import tiny_task
from rigs.deployment import TINY_TASK, Deployment, wait_until

ROOT = Path(__file__).parents[2]


def test_a_stock_grpc_client_verifies_the_server_enrols_and_trains(tmp_path):
    task = tmp_path / "linear.py"
    task.write_text(
        f"{TINY_TASK.read_text()}\ndef model(site): return nn.Linear(20, 3, bias=False)"
    )
    inputs, labels = tiny_task.points(200, seed=1).tensors
    np.savez(tmp_path / "data.npz", inputs=inputs.numpy(), labels=labels.numpy())
    (tmp_path / "foreign.txt").write_text(Fleet(tmp_path / "foreign").invite())
    shutil.copy(ROOT / "rigs" / "stock_client.py", tmp_path)

    def python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)

    outputs = ["--python_out=.", "--grpc_python_out=.", "link.proto", "round.proto"]
    python("-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *outputs).check_returncode()
    with Deployment(tmp_path, task) as fleet:
        server = fleet.server("--rounds", 30, "--uplink", "48B", "--downlink", "20B")
        wait_until(fleet.listening)
        client = ["stock_client.py", "127.0.0.1", fleet.server_port]
        assert "InvalidSignature" in python(*client, "foreign.txt", "data.npz", "model").stderr
        done = python(*client, fleet.invite, "data.npz", "model")
        assert (done.returncode, done.stdout) == (0, "digests differ\n"), done.stderr
        assert server.wait(60) == 0
    assert [line["devices"] for line in fleet.records()] == [1] * 30
    assert fleet.records()[-1]["metrics"]["accuracy"] > 0.9
    published = load_file(fleet.run / "model.safetensors")["weight"]
    assert np.array_equal(np.load(tmp_path / "model.npy"), published.ravel())
