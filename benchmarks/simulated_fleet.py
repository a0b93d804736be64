"""What a simulated round costs for each device, in a small fleet and a large one.

    python -m benchmarks.simulated_fleet --data DIR [--task mnist-cnn] [--devices 10 1000]

Processor time is that of the simulator and its processes together, after the first two rounds.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch

from flare_common.console.config import combine
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.simulation import simulate

WARM_UP_ROUNDS = 2


def measure(task, data, devices, updates):
    rounds, marks, stop, own = max(1, updates // devices), {}, threading.Event(), psutil.Process()

    def on_round(record):
        if (done := record["round"] - WARM_UP_ROUNDS) in (0, rounds):
            each = [sum(process.cpu_times()[:2]) for process in (own, *own.children())]
            marks[done] = time.monotonic(), *each
        if done == rounds:
            stop.set()

    settings = combine(Settings, task.settings, {"eval_every": 10**6, "rounds": 10**6})
    with tempfile.TemporaryDirectory() as folder:
        simulate(task, Path(folder), settings, devices, data, stop=stop, on_round=on_round)
    took, *each = (after - before for before, after in zip(marks[0], marks[rounds], strict=True))
    print(
        f"{devices:,} devices: {1e3 * sum(each) / rounds / devices:.2f} ms of processor time for "
        f"each device and round, with {sum(each) / took:.2f} cores busy. Each process's share: "
        + ", ".join(f"{used / sum(each):.0%}" for used in each),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--task", default="rigs/tiny_task.py")
    parser.add_argument("--devices", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--updates", type=int, default=3000, help="how many to time")
    flags = parser.parse_args()
    cores = torch.get_num_threads()
    for devices in flags.devices:
        # A second thread only wastes processor time on so few devices of so small a model.
        torch.set_num_threads(cores if devices > 10 else 1)
        measure(load_task(flags.task), flags.data, devices, flags.updates)


if __name__ == "__main__":
    main()
