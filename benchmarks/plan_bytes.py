"""Whether a device stays within `--plan`: IP packets at its interface, on three paths, twice over.

    sudo .venv/bin/python -m benchmarks.plan_bytes --plan 5MB --days 0.8
    sudo .venv/bin/python -m benchmarks.plan_bytes --plan 500kB --days 30 --minutes 20

Each path gets a server, the device that is measured, and a second one beside the server. They are
set up as in `carrier_bytes`, with IPv4 and with IPv6. The paths and heartbeats run 60 times faster,
and so does the plan's month, unless `--minutes` makes it pass quicker still.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.carrier_bytes import PATHS, deployment, forget_after
from flare_common.console.units import format_size, parse_size
from flare_common.protocol.carrier import DAY, MONTH_DAYS
from flare_common.protocol.link import TIMING, Timing
from flare_server.status.reading import RunReader

SPEED = 60
TASK = Path(__file__).with_name("plan_task.py")


def measure(plan, days, timing, nat_minutes, ipv6):
    settings = "--plan", f"{plan}B", "--min-devices", 2
    with deployment(timing, *settings, task=TASK, ipv6=ipv6) as (fleet, server, device, path):
        for index, namespace in enumerate((device, server)):
            fleet.device(index, 2, namespace=namespace)
        fleet.wait_for_round(1, 600)
        if nat_minutes:
            forget_after(path, nat_minutes * 60 / SPEED)
        first, began = device.ip_bytes(), time.monotonic()
        time.sleep(days * timing.day)
        used = device.ip_bytes()
        if days < MONTH_DAYS:  # Whole rounds, from the end of one to the end of another.
            fleet.wait_for_round(len(fleet.records()) + 1, 600)
            passed = (time.monotonic() - began) / timing.day
            used = first + (device.ip_bytes() - first) * MONTH_DAYS / passed
        time.sleep(3)  # For the server to write what the devices have reported.
        lines = fleet.records()
        counts = {d["name"]: d["plan_bytes"] for d in RunReader(fleet.run).read()["devices"]}
        return [
            f"{len(lines)} ({sum('metrics' in line for line in lines)})",
            sum(2 - line["devices"] for line in lines),
            f"{lines[-1]['every'] / 60:.0f} min",
            f"{format_size(used)} ({used / plan:.0%})",
            f"{counts['device-0'] / device.ip_bytes():.2f}",
            f"{counts['device-1'] / counts['device-0']:.2f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plan", type=parse_size, default="5MB")
    parser.add_argument("--days", type=float, default=0.8, help="Under 30 are scaled up to 30.")
    parser.add_argument("--minutes", type=float, help="The real time that those days take.")
    given = parser.parse_args()
    day = given.minutes * 60 / given.days if given.minutes else DAY / SPEED
    timing = Timing(heartbeat=TIMING.heartbeat / SPEED, patience=4, probe=1, lead=1, day=day)
    print(f"This takes about {given.days * day / 60 + 2:.0f} minutes.", flush=True)
    with ThreadPoolExecutor(2 * len(PATHS)) as pool:
        runs = {
            (label, version): pool.submit(
                measure, given.plan, given.days, timing, nat, version == 6
            )
            for (label, nat), version in product(PATHS.items(), (4, 6))
        }
        print(
            "path | IP | rounds (evaluated) | updates missed | last pace | 30 days | "
            "own count over the interface's | the second device's count over this one's"
        )
        for (label, version), run in runs.items():
            print(label, version, *run.result(), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
