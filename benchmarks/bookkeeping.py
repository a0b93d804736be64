"""All that a device does for a request beside the training steps, part by part, on one thread.

    .venv/bin/python -m benchmarks.bookkeeping [--huge]

A real device answers rounds of four steps. Its gradients are made up, and the time of its loss and
its optimiser is left out. The textbook is the paper's pull, accumulation, selection and encoding in
plain torch. Each figure is the mean processor time a round.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from flare_client.rounds.run_state import RunState
from flare_client.training.data import SiteData
from flare_client.training.task_learner import TaskLearner
from flare_common.model.weights import Weights
from flare_common.protocol.brief import write_brief
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.task import Task, sgd

CNN = [800, 32, 51_200, 64, 524_288, 512, 5120, 10]
FC = [784 * 4069, 4069, 4069**2, 4069, 4069**2, 4069, 40_690, 10]


class Seconds(Counter):
    def timed(self, part, function):
        def call(*arguments, **named):
            began = time.process_time()
            result = function(*arguments, **named)
            self[part] += time.process_time() - began
            return result

        return call

    def timing(self, part, make, *methods):
        """Like `make`, but these methods of what it makes are timed."""

        def made(*arguments):
            thing = make(*arguments)
            for method in methods:
                setattr(thing, method, self.timed(part, getattr(thing, method)))
            return thing

        return made


def made_up_gradients(sizes):
    return [torch.randn(size).pow_(3).mul_(1e-5) for size in sizes]


def adam(model, site):
    return torch.optim.Adam(model.parameters(), fused=True)


def timed_device(weights, sizes, algorithm, optimizer, seconds):
    gradients = made_up_gradients(sizes)

    def loss(model, batch):
        for parameter, gradient in zip(model, cycle(gradients)):
            parameter.grad = gradient
        return torch.ones((), requires_grad=True)

    task = Task(
        model=None,
        train_data=lambda site: [0],
        collate=list,
        loss=seconds.timed("training", loss),
        optimizer=seconds.timing("training", optimizer, "step"),
    )
    settings = TrainingSettings(algorithm=algorithm).for_model(
        weights.layout.size, len(weights.parameters)
    )
    brief = write_brief(b"", task, settings, weights.layout, np.zeros(0))
    run = RunState(
        brief, TaskLearner(task, Site(), weights, SiteData(task, Site(), 0)), torch.empty
    )
    run.follow = seconds.timed("apply the delta", run.follow)
    run.residual.norm = seconds.timed("residual norm", run.residual.norm)
    seconds.timing("compress", lambda: run.compressor, "accumulate", "sparsify")()
    hooks = "attach", "see_loss", "before_step", "after_step", "finish"
    guides = [
        seconds.timing(getattr(guide, "func", guide).__name__, guide, *hooks)
        for guide in run.algorithm.guides
    ]
    run.algorithm = replace(run.algorithm, guides=guides)
    return run


def request_parts(weights, sizes, algorithm, optimizer, rounds):
    """Seconds a round for each part, and for a pass of `a += b` taken between the rounds."""
    seconds = Seconds()
    run = timed_device(weights, sizes, algorithm, optimizer, seconds)

    def answer(k, deltas):
        run.follow(wire.Request(round=k, deltas=deltas, digest=0), None)
        return run.train(wire.Train(counted=k), lambda: None).update.payload

    with patch.object(weights, "load", seconds.timed("load the replica", weights.load)):
        update = answer(0, [])
        seconds.clear()
        for k in range(1, rounds + 1):
            update = seconds.timed("request", answer)(k, [update])  # It stands in for a delta.
            seconds.timed("a += b", weights.flat.add_)(run.replica.values)
            weights.flat.copy_(run.replica.values)  # The device may count on finding them there.
    one_pass, request = seconds.pop("a += b"), seconds.pop("request")
    seconds["the rest"] = request - seconds.total()
    del seconds["training"]
    return {part: total / rounds for part, total in seconds.items()}, one_pass / rounds


def textbook(tensors):
    sent = []
    for w, g, a, gradient in tensors:
        mask = a.abs() > a.abs().median()
        gradient += 0.05 * mask * (w - (g + a)).sign()
        a += w - g
        where = a.abs().topk(round(1e-5 * len(a)) + 1).indices
        sent.append(where.int().numpy().tobytes() + a[where].numpy().tobytes())
        a[where] = 0
    return b"".join(sent)


def textbook_seconds(sizes, rounds):
    tensors, seconds = list(zip(*map(made_up_gradients, [sizes] * 4), strict=True)), Seconds()
    for _ in range(rounds):
        seconds.timed("textbook", textbook)(tensors)
    return seconds["textbook"] / rounds


def measure(sizes, rounds, copies=1):
    print(f"{sum(sizes) * copies:,} weights")
    plain = textbook_seconds(sizes, rounds // 5) if copies == 1 else None
    weights = Weights(nn.ParameterList([torch.randn(size).mul_(0.05) for size in sizes * copies]))
    cases = ("flare", sgd), ("flare", adam), ("flare-paper", sgd)
    for algorithm, optimizer in cases if plain else cases[:1]:
        parts, one_pass = request_parts(weights, sizes, algorithm, optimizer, rounds)
        print(
            f"  {algorithm}, {optimizer.__name__}: a pass of a += b takes {1000 * one_pass:.2f} ms"
        )
        for part, seconds in (parts | {"all": sum(parts.values())}).items():
            print(f"    {part:18}{1000 * seconds:9.2f} ms {seconds / one_pass:7.2f} passes")
        if plain:
            same = sum(parts[part] for part in parts if "Pull" in part or part == "compress")
            print(f"    pull and compress: {plain / same:.1f} times the textbook's speed")
    if plain:
        print(f"  textbook {1000 * plain:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--huge", action="store_true", help="also 364 million weights (5 GB)")
    huge = parser.parse_args().huge
    torch.set_num_threads(1)
    measure(CNN, 100)
    measure(FC, 10)
    if huge:
        measure(FC, 10, copies=10)


if __name__ == "__main__":
    main()
