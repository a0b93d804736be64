"""A run, nats-server and gateways as real processes, under the load of `crowd`, on loopback.

    python -m benchmarks.gateway_scale [--devices 1000 10000 50000]

Each gateway has a key of its own and up to 10,000 devices. Every device answers every round.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.crowd import Crowd
from benchmarks.fleet_scale import TASK, updates
from flare_common.protocol.invite import read_invite
from flare_server.gateway.connections import LIMITS
from rigs.broker import Nats
from rigs.deployment import Deployment, free_port, is_listening, wait_until

WEIGHTS = 600_000
WARM_UP_ROUNDS = 1
PATIENCE = 1500
SPARE_MEMORY = 1e9


def memory_of(processes):
    return sum(process.memory_info().rss for process in processes)


def start_gateway(fleet, nats, number):
    port, key = free_port(), fleet.folder / f"gateway-{number}"
    fleet.command("flare-server", "certify", key, "--fleet", fleet.fleet)
    flags = ["--broker", nats.url, "--fleet", key, "--listen", f"127.0.0.1:{port}"]
    process = fleet.start(key.name, "flare-server", "gateway", *flags)
    return port, psutil.Process(process.pid)


def measure(fleet, nats, devices, rounds, payloads):
    fleet.task.write_text(TASK.format(weights=WEIGHTS))
    settings = ["--min-devices", devices, "--uplink", "128B", "--downlink", "256B"]
    settings += ["--set", "deadline=10m", "--set", "eval_every=1000000", "--status", "off"]
    run = psutil.Process(fleet.server(*settings, "--broker", nats.url, "--listen", "off").pid)
    wait_until(lambda: "Taking gateways" in fleet.log("server"))
    count = -(-devices // LIMITS.devices)
    ports, gateways = zip(*(start_gateway(fleet, nats, n) for n in range(count)), strict=True)
    wait_until(lambda: all(map(is_listening, ports)))
    parts = {"run": [run], "gateway": gateways, "broker": [psutil.Process(nats.process.pid)]}
    idle = {name: memory_of(processes) for name, processes in parts.items()}
    crowds, began = [], time.monotonic()
    for n, port in enumerate(ports):
        crowd, size = (
            Crowd(n, port, read_invite(fleet.invite), payloads),
            len(range(n, devices, count)),
        )
        forked = multiprocessing.get_context("fork")
        crowds.append(forked.Process(target=crowd.run, args=(size, PATIENCE), daemon=True))
        crowds[-1].start()

    def mark(round):
        def reached():
            assert all(crowd.is_alive() for crowd in crowds), "a crowd has ended"
            assert psutil.virtual_memory().available > SPARE_MEMORY, "memory has run short"
            return len(fleet.records()) >= round

        wait_until(reached, PATIENCE)
        used = {name: sum(sum(p.cpu_times()[:2]) for p in some) for name, some in parts.items()}
        return len(fleet.records()), used, nats.bytes_carried(), time.monotonic()

    try:
        first, before, carried, joined = mark(WARM_UP_ROUNDS)
        last, after, carried_after, ended = mark(first + rounds)
        grown = {name: memory_of(processes) - idle[name] for name, processes in parts.items()}
        status = json.loads(
            fleet.command("flare-server", "status", "--run", fleet.run, "--json").stdout
        )
    finally:
        for crowd in crowds:
            crowd.kill()
    assert {record["devices"] for record in fleet.records()[:last]} == {devices}
    held, counted = [gateway["devices"] for gateway in status["gateways"]], (last - first) * devices
    print(
        f"{devices:,} devices, held as {held}: through round {first} in {joined - began:.0f} s, "
        f"then {(ended - joined) / (last - first):.1f} s a round by the clock. The broker carries "
        f"{(carried_after - carried) / counted:.0f} B an update."
    )
    for name in parts:
        cost = 1e6 * (after[name] - before[name]) / counted
        print(f"  {name}: {cost:.0f} µs an update, {grown[name] / devices / 1e3:.1f} kB a device")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, nargs="+", default=[1000, 10_000, 50_000])
    parser.add_argument("--updates", type=int, default=50_000, help="to time, in 3 rounds or more")
    flags = parser.parse_args()
    payloads = list(updates(WEIGHTS, 5000))
    for devices in flags.devices:
        with (
            tempfile.TemporaryDirectory() as folder,
            Deployment(Path(folder), Path(folder, "task.py")) as fleet,
            Nats(Path(folder)) as nats,
        ):
            measure(fleet, nats, devices, max(3, flags.updates // devices), payloads)


if __name__ == "__main__":
    main()
