"""A device's bytes as a carrier counts them: whole IP packets at its interface, both directions.

    sudo .venv/bin/python -m benchmarks.carrier_bytes --data DIR

Runs flare-server and flare-client with TLS and the task mnist-cnn, in network namespaces 100 ms
apart. DIR holds MNIST. Needs iproute2, nftables, vde-switch and vde-wirefilter.

Time runs 30 times faster: rounds 30 minutes apart take 60 s, a heartbeat 8 s. The waits for an
answer shrink less, since round trips do not, and TCP's own timers not at all, so a packet sent
into a dead connection is repeated a few times less than it would be.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from flare_common.protocol.link import TIMING, Timing
from rigs.deployment import Deployment, wait_until
from rigs.namespaces import SERVER_ADDRESS, SERVER_IPV6, long_haul

SPEED = 30
FAST = Timing(heartbeat=TIMING.heartbeat / SPEED, patience=4, probe=1, lead=3)
EVERY = 1800 // SPEED
ROUNDS_A_MONTH = 30 * 48
PATHS = {"keeps idle connections": None, "forgets after 6 minutes": 6, "forgets after 3 minutes": 3}


@contextmanager
def deployment(timing, *settings, task="mnist-cnn", ipv6=False):
    host = f"[{SERVER_IPV6}]" if ipv6 else SERVER_ADDRESS
    with tempfile.TemporaryDirectory() as folder, long_haul(Path(folder), 100, ipv6=ipv6) as ends:
        server, device, path = ends
        with Deployment(Path(folder), task, host=host, timing=timing) as fleet:
            fleet.server(*settings, namespace=server)
            wait_until(lambda: f":{fleet.server_port}" in server.run("ss", "-ltn"))
            yield fleet, server, device, path


def forget_after(path, seconds):
    """Be a NAT that silently drops a connection once it has been idle this long."""
    hook = 'type filter hook ingress device "end_{}" priority 0'
    path.nft(f"""table netdev nat {{
        set flows {{ type inet_service; flags dynamic, timeout; timeout {seconds:.0f}s; }}
        chain up {{ {hook.format("b")}
            tcp flags syn update @flows {{ tcp sport }} accept
            tcp sport @flows update @flows {{ tcp sport }} accept
            drop
        }}
        chain down {{ {hook.format("a")}
            tcp dport @flows update @flows {{ tcp dport }} accept
            drop
        }}
    }}""")


def paced(data, rounds, nat_minutes):
    """The bytes of each round after the first, and what those rounds carried."""
    settings = "--every", f"{EVERY}s", "--min-devices", 3, "--set", "steps=4"
    with deployment(FAST, "--data", data, *settings) as (fleet, server, device, path):
        # One device alone would not fill the downlink's budget.
        for index, namespace in enumerate((device, server, server)):
            fleet.device(index, 10, "--data", data, namespace=namespace)
        marks = []
        for number in range(1, rounds + 2):
            fleet.wait_for_round(number, 600)
            if number == 1 and nat_minutes:
                forget_after(path, nat_minutes * 60 / SPEED)
            time.sleep(1)
            marks.append(device.ip_bytes())
        missed = sum(3 - row["devices"] for row in fleet.records())
        remark = f"{fleet.payload()}, {missed} updates missed"
        return [after - before for before, after in pairwise(marks)], remark


def waiting(data):
    """A first join, a device's restart and an idle hour, while the server waits for a second."""
    with deployment(FAST, "--data", data, "--min-devices", "2") as (fleet, _, device, _):
        joins = []
        for starts in (1, 2):
            before = device.ip_bytes()
            process = fleet.device(0, 10, "--data", data, namespace=device)
            wait_until(lambda starts=starts: fleet.log("device-0").count("Connected") >= starts)
            time.sleep(30)
            joined = device.ip_bytes()
            time.sleep(2 * 3600 / SPEED)
            hour = (device.ip_bytes() - joined) / 2
            joins.append(joined - before - hour * 30 * SPEED / 3600)
            process.kill()
            process.wait()
        return *joins, hour


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=16)
    arguments = parser.parse_args()
    print(f"This takes about {arguments.rounds * EVERY // 60 + 2} minutes.", flush=True)
    with ThreadPoolExecutor() as pool:
        idle = pool.submit(waiting, arguments.data)
        runs = {
            label: pool.submit(paced, arguments.data, arguments.rounds, minutes)
            for label, minutes in PATHS.items()
        }
        first, restart, hour = idle.result()
        print(f"first join {first:,.0f} B; restart {restart:,.0f} B; idle hour {hour:,.0f} B")
        for label, future in runs.items():
            rounds, remark = future.result()
            usual = statistics.median(rounds)
            print(
                f"a path that {label}: {usual:,.0f} B a round, {usual * ROUNDS_A_MONTH / 1e6:.2f} "
                f"MB a month, and {sum(rounds) - usual * len(rounds):,.0f} B more to learn that"
                f"\n  {remark}: {rounds}"
            )


if __name__ == "__main__":
    main()
