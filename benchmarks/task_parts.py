"""What each optional part of a task costs a simulated round, on a small and a large model.

    python -m benchmarks.task_parts [PART ...]

Two devices take four steps a round on one thread. Times are processor milliseconds: the start is
everything up to the end of round 1, and a round is the median of the later ones, for one device.
"""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from flare_common.settings import Settings
from flare_common.task import Task
from flare_lab.simulation import simulate

DEVICES = 2
SIZES = {"small": (64, 300), "large": (4069, 5)}
"""The width of three hidden layers, and how many rounds are timed."""


def examples(site):
    return TensorDataset(torch.rand(256, 784), torch.randint(10, (256,)))


class Stream(IterableDataset):
    def __init__(self, site):
        self.rows = examples(site)

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return zip(*self.rows.tensors, strict=True)


def train_step(model, batch, optimizers):
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizers[0].step()
    return loss


def halves(model, site):
    return [torch.optim.SGD(half.parameters(), 0.1) for half in (model[:3], model[3:])]


PARTS = {
    "nothing": {},
    "scheduler": {"scheduler": lambda sgd, site: torch.optim.lr_scheduler.StepLR(sgd, 50)},
    "train_step": {"train_step": train_step},
    "two optimisers": {"optimizer": halves},
    "personal": {"personal": ["6.*"]},
    "stream": {"train_data": Stream},
    "Adam": {"optimizer": lambda model, site: torch.optim.Adam(model.parameters())},
    "RAdam": {"optimizer": lambda model, site: torch.optim.RAdam(model.parameters())},
}


def measure(parts, width, rounds):
    def model(site):
        layers = map(nn.Linear, [784, width, width, width], [width, width, width, 10])
        return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]

    task, ends = Task(**{"model": model, "train_data": examples} | parts), [time.process_time()]
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(rounds=rounds + 2, eval_every=1000)
        simulate(
            task,
            Path(folder),
            settings,
            DEVICES,
            on_round=lambda _: ends.append(time.process_time()),
        )
    start, *later, _ = (1000 * (after - before) for before, after in pairwise(ends))
    return f"start {start:6.0f}, round {median(later) / DEVICES:7.2f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure(PARTS["Adam"], 8, 1)  # Whatever torch imports on first use is no part's cost.
    for name in sys.argv[1:] or PARTS:
        figures = (f"{size}: {measure(PARTS[name], *how)}" for size, how in SIZES.items())
        print(f"{name:15}", *figures, sep="   ", flush=True)
