"""The example Flower app beside its adapted form: accuracy, and bytes each way.

Both run unchanged over the gateway, against `flare-client --app` processes on loopback. The bytes
are those of every serialised Flower message, first model and evaluation included.
"""

import argparse
import importlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import torch

from flare_common.flower.internals import write_message
from flare_server import GatewayGrid

EXAMPLE = Path(__file__).parents[1] / "examples" / "flower-app"


class CountingGrid(GatewayGrid):
    up = down = 0

    def push_messages(self, messages):
        messages = list(messages)
        self.down += sum(len(write_message(message)) for message in messages)
        return super().push_messages(messages)

    def pull_messages(self, message_ids):
        replies = super().pull_messages(message_ids)
        self.up += sum(len(write_message(reply)) for reply in replies)
        return replies


def measure(form, rounds, seed, data, devices, scratch):
    folder = EXAMPLE / form
    config = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    config |= {"data": str(data), "nodes": devices, "rounds": rounds, "seed": seed}
    sys.path.insert(0, str(folder))
    processes = []
    try:
        with CountingGrid("127.0.0.1:0", insecure=True, run_config=config) as grid:
            for index in range(devices):
                command = [Path(sys.executable).with_name("flare-client"), "--insecure"]
                command += ["--server", f"127.0.0.1:{grid.port}", "--app", "digits.client_app:app"]
                command += ["--partition", f"{index}/{devices}", "--threads", "1"]
                command += ["--state", scratch / f"device-{index}"]
                processes.append(subprocess.Popen(command, cwd=folder))
            result = importlib.import_module("digits.server_app").run(grid, config)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    scores = result.evaluate_metrics_serverapp
    return {
        "form": form,
        "seed": seed,
        "rounds": rounds,
        "up_bytes_a_device": grid.up // devices,
        "down_bytes_a_device": grid.down // devices,
        "accuracy": {round: scores[round]["accuracy"] for round in sorted(scores)},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=["original", "adapted"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds MNIST/")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("flwr").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_DATA_HOME"] = scratch  # Where the adapted app's run folder goes.
        arguments = options.seed, options.data.absolute(), options.devices, Path(scratch)
        print(json.dumps(measure(options.form, options.rounds, *arguments)))


if __name__ == "__main__":
    main()
