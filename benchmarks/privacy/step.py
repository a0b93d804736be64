"""A private step against Opacus's own on the same batch: processor time, and peak memory.

python -m benchmarks.privacy.step
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import warnings
from pathlib import Path

import psutil
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.utils.data import TensorDataset

from flare_client.privacy.protecting import Protection
from flare_client.training.task_learner import open_task_learner
from flare_common import Site, Task
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_tasks import mnist_cnn

BATCH, STEPS = 256, 4


def mlp(*widths):
    return nn.Sequential(nn.Flatten(), nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


MODELS = {
    "MLP, 6,634 weights": (lambda: mlp(196, 32, 10), (196,), 10),
    "MLP, 101,770 weights": (lambda: mlp(784, 128, 10), (784,), 3),
    "mnist-cnn at a quarter of its width": (
        lambda: mnist_cnn.model(Site(options={"width": 0.25})),
        (1, 28, 28),
        3,
    ),
    "mnist-cnn, 582,026 weights": (lambda: mnist_cnn.model(Site()), (1, 28, 28), 1),
}


def opacus(model, data, folder):
    model, (inputs, labels) = GradSampleModule(model()), data.tensors
    plain = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = DPOptimizer(plain, noise_multiplier=1, max_grad_norm=1, expected_batch_size=BATCH)

    def round():
        for _ in range(STEPS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return round


def ours(model, data, folder):
    """With the sampling, the ledger and the secure noise, which the other side goes without."""
    settings = TrainingSettings(epsilon=3, steps=STEPS, privacy_batch=100 * BATCH)
    task, site = Task(lambda site: model(), lambda site: data), Site(state=folder / "task")
    learner = open_task_learner(task, site, None, wire.Brief(), settings)
    learner = Protection().protect(learner, settings, b"run", folder)
    left = [*range(1, 101)]

    def round():
        learner.hear(wire.Train(privacy={"rounds": 100, "rounds_left": left.pop()}))
        learner.train(100 - len(left), settings, ())

    return round


def measure(side, name):
    model, shape, rounds = MODELS[name]
    data = TensorDataset(torch.rand(BATCH, *shape), torch.randint(10, (BATCH,)))
    before, seconds = psutil.Process().memory_info().rss, []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        round = side(model, data, Path(folder))
        for _ in range(1 + rounds):
            began = time.process_time()
            round()
            seconds.append((time.process_time() - began) / STEPS)
    return min(seconds[1:]), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()  # Neither side is to pay for torch's late imports.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in MODELS:
            (own, memory), (theirs, their_memory) = (
                pool.apply(measure, (side, name)) for side in (ours, opacus)
            )
            print(
                f"{name}: {1000 * own:.1f} ms against {1000 * theirs:.1f}, or {own / theirs:.2f} "
                f"times. {memory / 1e6:.0f} MB more at the peak, against {their_memory / 1e6:.0f}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
