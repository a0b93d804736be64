"""The steps of docs/guides/suspects.md, with real processes."""

import json
import re
import signal
from urllib.request import ProxyHandler, build_opener

from safetensors.torch import load_file

from rigs import tiny_task
from rigs.deployment import TINY_TASK, Deployment, wait_until

TURNS_IN = 20
TASK = f"""{TINY_TASK.read_text()}

steps, faulty = 0, False

def train_data(site):
    global faulty
    faulty = site.index == 2
    return points(200, seed=1 + site.index)

def loss(model, batch):
    global steps
    steps += 1
    shift = faulty and steps > 4 * {TURNS_IN}
    return nn.functional.cross_entropy(model(batch[0]), (batch[1] + shift) % 3)
"""


def test_a_device_goes_wrong_is_revoked_and_the_fleet_goes_back_to_a_sound_model(tmp_path):
    (task := tmp_path / "points.py").write_text(TASK)
    with Deployment(tmp_path, task) as fleet:

        def ask(*words):
            return fleet.command("flare-server", *words).stdout

        server = fleet.server(
            "--min-devices",
            3,
            "--status",
            "127.0.0.1:0",
            "--every",
            "100ms",
            "--set",
            "eval_every=10",
        )
        devices = [fleet.device(index, 3, "--stay") for index in range(3)]
        wait_until(lambda: "device-2 is suspect" in fleet.log("server"))
        url = re.search(r"status page is at (\S+)", fleet.log("server"))[1]
        series = lambda: build_opener(ProxyHandler({})).open(f"{url}metrics").read().decode()  # noqa: E731
        wait_until(lambda: 'flare_device_suspect{device="device-2"' in series())
        suspect = json.loads(ask("status", "--run", fleet.run, "--json"))["devices"][0]
        assert (suspect["name"], suspect["suspicion"]) == ("device-2", "misfit")
        assert TURNS_IN < suspect["named_in"] < TURNS_IN + 40

        ask("revoke", "device-2", "--fleet", fleet.fleet)
        assert devices[2].wait(60) == 2
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
        assert "SUSPECT" not in ask("status", "--run", fleet.run)
        sound = tmp_path / "sound.safetensors"
        ask("export", "--run", fleet.run, "--round", "best", sound)

        fleet.run = tmp_path / "second"
        assert fleet.server("--min-devices", 2, "--init", sound, "--rounds", 5).wait(120) == 0
        assert [line["devices"] for line in fleet.records()] == [2] * 5
        assert fleet.records()[0]["train_loss"] < 0.3
        model = tiny_task.model(type("Site", (), {"options": {}}))
        model.load_state_dict(load_file(fleet.run / "model.safetensors"))
        points, labels = tiny_task.points(300, seed=0).tensors
        assert (model(points).argmax(1) == labels).float().mean() > 0.97
