"""What steps that follow the pace do to small data sets, against 4 steps and against 32.

python -m benchmarks.accuracy.local_work
"""

import tempfile
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.plan_task import CLASSES, FEATURES, points
from flare_common import Task
from flare_lab import simulate

WORK = {"4 steps": {}, "--every 30m": {"every": "30m"}, "32 steps": {"steps": 32}}


def noisy(count, site):
    """A fifth of the labels are drawn at random."""
    inputs, labels = points(count, seed=site.index).tensors
    draw = torch.Generator().manual_seed(site.index)
    labels[::5] = torch.randint(CLASSES, labels[::5].shape, generator=draw)
    return TensorDataset(inputs, labels)


def main():
    torch.set_num_threads(1)
    print("examples a device | work | held-out accuracy and loss at rounds 20 and 60")
    for count in (50, 200, 2000):
        task = Task(
            model=lambda site: nn.Sequential(
                nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES)
            ),
            train_data=partial(noisy, count),
            test_data=lambda site: points(2000, seed=100),
        )
        for name, work in WORK.items():
            with tempfile.TemporaryDirectory() as run:
                lines = simulate(
                    task, 4, 60, run=run, progress=False, eval_every=20, **work
                ).history
            figures = (lines[round - 1]["metrics"] for round in (20, 60))
            texts = (f"{each['accuracy']:.3f}, {each['loss']:.2f}" for each in figures)
            print(count, name, *texts, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
