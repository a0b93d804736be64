"""Real processes, over TLS."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from flare_lab.digits import write_digits
from flare_lab.relay import Relay
from rigs.deployment import BIN, Deployment, records, same_weights, wait_until


def simulated(deployment, *settings):
    folder = deployment.folder / "simulated"
    fleet = ["--task", deployment.task, "--devices", 2, "--threads", 1]
    deployment.command("flare-lab", "simulate", "--run", folder, *fleet, *settings)
    return folder / "model.safetensors"


def test_a_run_whose_server_is_killed_ends_like_its_simulation_on_every_device(tmp_path):
    settings = ["--rounds", 60, "--uplink", "40B", "--seed", 5]
    with Deployment(tmp_path) as fleet:
        exports = [tmp_path / f"{index}.safetensors" for index in range(2)]
        devices = [fleet.device(i, 2, "--export", exports[i]) for i in range(2)]
        for killed_after in (10, 35, None):
            server = fleet.server(*settings, "--min-devices", 2, "--every", "30ms")
            if killed_after:
                fleet.wait_for_round(killed_after)
                server.kill()
                server.wait()
        assert [process.wait(120) for process in (server, *devices)] == [0, 0, 0]
        assert [line["round"] for line in fleet.records()] == [*range(1, 61)]
        expected = simulated(fleet, *settings)
        for model in (fleet.run / "model.safetensors", *exports):
            assert same_weights(model, expected)


def test_a_device_that_is_stopped_cleanly_loses_nothing(tmp_path):
    settings = ["--rounds", 40, "--uplink", "40B"]
    with Deployment(tmp_path) as fleet:
        server = fleet.server(*settings, "--set", "min_updates=2", "--every", "30ms")
        devices = [fleet.device(index, 2) for index in range(2)]
        fleet.wait_for_round(10)
        devices[0].terminate()
        assert devices[0].wait(60) == 0
        fleet.invite.unlink()  # An enrolled device needs it no more.
        devices[0] = fleet.device(0, 2)
        assert [process.wait(120) for process in (server, *devices)] == [0, 0, 0]
        assert same_weights(fleet.run / "model.safetensors", simulated(fleet, *settings))


def test_a_staying_device_follows_from_run_to_run_and_downloads_nothing_it_holds(tmp_path):
    write_digits(tmp_path)
    export = tmp_path / "current.safetensors"
    with Deployment(tmp_path, "mnist-cnn-paper") as fleet:
        device = fleet.device(0, 1, "--data", tmp_path, "--stay", "--export", export)
        runs = {
            "a": ("mnist-cnn-paper", "--set", "batch_size=8"),
            "b": ("mnist-cnn",),
            "c": ("mnist-cnn", "--init", tmp_path / "b" / "model.safetensors", "--seed", 1),
        }
        for name, (fleet.task, *settings) in runs.items():
            fleet.run = tmp_path / name
            server = fleet.server("--rounds", 3, "--data", tmp_path, *settings)
            assert server.wait(120) == 0
            assert same_weights(export, fleet.run / "model.safetensors")
        assert sum(line["down_bytes"] for line in records(tmp_path / "c")) <= 3 * 256
        assert device.poll() is None


def test_a_round_costs_under_600_socket_bytes_start_up_included(tmp_path):
    wide = ["--set", "task.width=4000", "--set", "steps=1"]
    with Deployment(tmp_path) as fleet:
        server = fleet.server("--rounds", 300, *wide, "--min-devices", 3)
        with Relay(fleet.server_port) as counter:
            devices = [fleet.device(i, 3, address=f"127.0.0.1:{counter.port}") for i in range(3)]
            assert [process.wait(200) for process in (server, *devices)] == [0] * 4
        payload = sum(line["up_bytes"] + line["down_bytes"] for line in fleet.records())
        assert 900 * 350 < payload < counter.total <= 900 * 600


def test_ctrl_c_leaves_no_process_of_the_demo_behind(tmp_path):
    demo = psutil.Popen([BIN / "flare-lab", "demo", "--run", tmp_path], start_new_session=True)
    try:
        wait_until(lambda: records(tmp_path), timeout=200)
        children = demo.children(recursive=True)
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) == 130
        assert len(children) == 5
        assert not [child for child in children if child.is_running()]
    finally:
        if demo.poll() is None:
            os.killpg(demo.pid, signal.SIGKILL)


@pytest.mark.parametrize("package", ["flare_client", "flare_server", "flare_lab"])
def test_help_loads_nothing_heavy(package):
    command = [sys.executable, "-X", "importtime", "-m", package, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage" in done.stdout
    assert not imported & {"torch", "grpc", "flwr", "numpy"}
