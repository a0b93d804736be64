"""What a round costs the run, and how long status takes, as the fleet grows around one sample.

    python -m benchmarks.sampled_round [--devices 10000 1000000] [--sample 10000]

Every device is enrolled in the fleet's register, and is present and ready. There are no sockets:
frames go straight to the puppets of `fleet_scale`, whose own time is left out.
"""

import argparse
import logging
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.fleet_scale import TASK, Puppet, updates
from flare_common.protocol.invite import parse_invite
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_server.fleet.register import Claim, Fleet
from flare_server.gateway.process import dedicate_process, expect_devices
from flare_server.rounds.coordinator import Coordinator
from flare_server.status.liveness import marked_live
from flare_server.storage.opening import open_run
from flare_server.transport import Joined, Received
from rigs.deployment import BIN

WEIGHTS = 600_000
BATCH = 500
WARM_UP_ROUNDS = 2


def enrol(fleet, devices):
    token = parse_invite(fleet.invite(devices)).token
    claims = [Claim.of(n.to_bytes(16), f"device-{n}", token) for n in range(devices)]
    assert fleet.admit_all(claims) == [[]] * devices
    return [Joined(node, claim.identity, claim.name) for node, claim in enumerate(claims)]


def round_costs(run, events, payloads, rounds):
    server, costs = Coordinator(run, time.time), {}
    puppets = [Puppet(payloads, briefed=True) for _ in events]
    while run.round < WARM_UP_ROUNDS + rounds:
        batch, events[-BATCH:] = events[-BATCH:], []
        round, began = run.round, time.process_time()
        frames = server.step(batch)
        costs[round] = costs.get(round, 0) + time.process_time() - began
        events += [Received(node, puppets[node].reply(frame)) for node, frame in frames]
    return [cost for round, cost in costs.items() if round >= WARM_UP_ROUNDS]


def time_status(folder, *flags):
    took = []
    for _ in range(3):
        began, used = time.monotonic(), sum(psutil.Process().cpu_times()[2:4])
        command = [BIN / "flare-server", "status", "--run", folder, *flags]
        subprocess.run(command, check=True, capture_output=True)
        took.append((time.monotonic() - began, sum(psutil.Process().cpu_times()[2:4]) - used))
    return "{:.2f} s by the clock and {:.2f} s of processor time".format(*min(took))


def measure(folder, devices, sample, rounds, payloads):
    (task := folder / "task.py").write_text(TASK.format(weights=WEIGHTS))
    limits = {"uplink": "128B", "downlink": "256B", "deadline": "1h", "eval_every": 10**6}
    settings = Settings(min_devices=devices, sample=sample / devices, **limits)
    expect_devices(devices)
    events = enrol(Fleet(folder / "fleet"), devices)
    with open_run(folder / "run", load_task(str(task)), settings) as run, marked_live(run.folder):
        cost = median(round_costs(run, events, payloads, rounds))
        counted = run.record["devices"]
        print(
            f"{devices:,} devices, {counted:,} in a round: {cost:.2f} s a round, "
            f"{1e6 * cost / counted:.0f} µs an update, "
            f"{psutil.Process().memory_info().rss / 1e9:.1f} GB with the puppets. "
            f"Status: {time_status(run.folder)}.",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--sample", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=10)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    dedicate_process()
    payloads = list(updates(WEIGHTS, flags.sample))
    for devices in flags.devices:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), devices, flags.sample, flags.rounds, payloads)


if __name__ == "__main__":
    main()
