"""The seeded fault schedules of `make test`, as many as you like.

TMPDIR=/dev/shm .venv/bin/python -m benchmarks.fault_schedules [--first 0] [--count 100000]
"""

import argparse
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

from rigs.broker_schedules import BrokeredWorld
from rigs.schedules import World, schedules


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--gateways", action="store_true", help="with two, and a broker")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tally, failed = Counter(), []
    kind = BrokeredWorld if arguments.gateways else World
    with tempfile.TemporaryDirectory() as folder, schedules(Path(folder), tally, kind) as run:
        for done in range(1, arguments.count + 1):
            try:
                run(seed := arguments.first + done - 1)
            except Exception:
                failed.append(seed)
                traceback.print_exc(limit=-3)
            if done % 1000 == 0 or done == arguments.count:
                print(
                    f"{done:,} run, {len(failed)} failed, {time.process_time():.0f} s", flush=True
                )
    print(dict(tally))
    raise SystemExit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
