"""A simulated round of `flare-paper` on the FC model, against the tests' plain transcription.

    python -m benchmarks.simulation_speed --data DIR

Both train the same model on the same data with one thread. Times are processor seconds, for the
rounds after the first, with evaluation left out.
"""

import argparse
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from flare_common import Site
from flare_common.console.config import combine
from flare_common.settings import PAPER_DENSITY, Settings
from flare_common.task import Task, installed_task
from flare_lab.simulation import simulate
from rigs.plain_flare import plain_round


def simulated(task: Task, data: Path | None, devices: int, rounds: int) -> float:
    settings = combine(Settings, task.settings, {"algorithm": "flare-paper"})
    stop, ends = threading.Event(), []

    def on_round(record: object) -> None:
        ends.append(time.process_time())
        if len(ends) > rounds:
            stop.set()

    with tempfile.TemporaryDirectory() as folder:
        simulate(task, Path(folder), settings, devices, data, stop=stop, on_round=on_round)
    return (ends[rounds] - ends[0]) / rounds


def plain(task: Task, data: Path | None, devices: int, rounds: int) -> float:
    settings, site = combine(Settings, task.settings), Site(data, count=devices)
    model = task.seeded_model(site, settings.seed)
    residuals = [[torch.zeros_like(p) for p in model.parameters()] for _ in range(devices)]
    batches = [
        [task.train_data(replace(site, index=index))[: settings.batch_size]]
        for index in range(devices)
    ]
    paper = {"R": PAPER_DENSITY, "tau": settings.tau, "c": settings.tau_decay, "p": 1}
    ends = []
    for k in range(1, rounds + 2):
        plain_round(
            model, residuals, batches, task.loss, lambda m: task.optimizer(m, site), k, **paper
        )
        ends.append(time.process_time())
    return (ends[-1] - ends[0]) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--devices", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2, help="how many to time")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    built_in = installed_task("mnist-fc")
    layer_by_layer = replace(built_in, model=lambda site: nn.Sequential(*built_in.model(site)))
    for name, task in (("mnist-fc", built_in), ("its layers one by one", layer_by_layer)):
        ours, theirs = (
            measure(task, flags.data, flags.devices, flags.rounds) for measure in (simulated, plain)
        )
        print(f"{name}: {ours:.2f} s a round, plain {theirs:.2f} s: {theirs / ours:.1f}× faster")


if __name__ == "__main__":
    main()
