"""A small task for 100,000 rounds, whose labels change at round 90,000.

    .venv/bin/python -m benchmarks.long_run

The server and two devices share this process, so its memory bounds that of each. The devices
find the change as they would new files: by loading their data again.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from torch.utils.data import TensorDataset

from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.simulation import simulate
from flare_server.storage.opening import open_run
from rigs.deployment import TINY_TASK


class Drifting:
    """The test set, with whatever labels are right by now."""

    def __init__(self, data, shift):
        self.data, self.shift = data, shift

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        point, label = self.data[index]
        return point, (label + self.shift()) % 3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100_000)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    tiny, shift, recovered = load_task(str(TINY_TASK)), 0, None

    def train_data(site):
        points, labels = tiny.train_data(site).tensors
        return TensorDataset(points, (labels + shift) % 3)

    def watch(record):
        nonlocal shift, recovered
        round, accuracy = record["round"], record.get("metrics", {}).get("accuracy")
        if shift and not recovered and accuracy and accuracy > 0.95:
            recovered = round
        if round % (rounds // 10) == 0:
            stored = sum(path.stat().st_size for path in folder.glob("state/*.*"))
            print(
                f"round {round}: accuracy {accuracy:.3f}, "
                f"{psutil.Process().memory_info().rss / 1e6:.1f} MB resident, "
                f"{stored / 1e6:.2f} MB of journal and snapshots",
                flush=True,
            )
        shift = int(round >= 0.9 * rounds)

    task = replace(
        tiny,
        train_data=train_data,
        test_data=lambda site: Drifting(tiny.test_data(site), lambda: shift),
    )
    settings = Settings(rounds=rounds, steps=2, uplink="32B", eval_every=100)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        simulate(task, folder, settings, 2, on_round=watch)
        print(f"Back above 95% at round {recovered}.")
        began = time.process_time()
        with open_run(folder, task, settings):
            print(f"Resuming takes {time.process_time() - began:.2f} s of processor time.")


if __name__ == "__main__":
    main()
