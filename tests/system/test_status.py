"""What an operator sees of real processes."""

import json
import re
from urllib.request import ProxyHandler, build_opener

import torch
from safetensors.torch import save_file

from rigs import tiny_task
from rigs.deployment import Deployment

WIDTH = 4000


def test_a_server_is_watched_and_then_killed(tmp_path):
    site = type("Site", (), {"options": {"width": WIDTH}})
    torch.manual_seed(5)
    save_file(tiny_task.model(site).state_dict(), init := tmp_path / "init.safetensors")
    with Deployment(tmp_path) as fleet:

        def status():
            done = fleet.command("flare-server", "status", "--run", fleet.run, "--json")
            return json.loads(done.stdout)

        model = ("--init", init, "--set", f"task.width={WIDTH}", "--set", "lr=0.001")
        server = fleet.server("--status", "127.0.0.1:0", "--every", "100ms", *model)
        fleet.device(0, 1)
        fleet.wait_for_round(2)
        url = re.search(r"status page is at (\S+)", fleet.log("server"))[1]
        with build_opener(ProxyHandler({})).open(f"{url}healthz") as health:
            assert health.read() == b"running\n"
        live = status()
        assert (live["state"], live["in_trouble"]) == ("running", 0)
        assert live["devices"][0]["down_bytes"] > 4 * live["trained_weights"]
        assert "Round 1: 1 device" in fleet.log("server")
        for line in ("Downloading the model", "Downloaded the model: 384 kB", "Round 1: loss"):
            assert line in fleet.log("device-0")
        server.kill()
        server.wait()
        after = status()
        assert (after["state"], after["round"]) == ("interrupted", len(fleet.records()))
