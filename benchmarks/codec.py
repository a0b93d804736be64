"""The codec's size and speed, on a CNN's real updates and on scattered indices.

    .venv/bin/python benchmarks/codec.py --data DIR

DIR holds MNIST as torchvision stores it. Times are processor time on one thread.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from torch import nn
from torchvision.datasets import MNIST

from flare_common.codec import (
    capacity,
    decode,
    decode_many,
    encode_floats,
    encode_within,
    interpolative,
)
from flare_common.model.entries import Indices, Values

CNN = 582_026
DEVICES, EXAMPLES, UPLINK = 10, 600, 112
Candidates = tuple[Indices, Values]


def ranked(residual: torch.Tensor, count: int) -> Candidates:
    indices = residual.abs().topk(min(count, int(residual.count_nonzero()))).indices
    return indices.numpy(), residual[indices].numpy()


def send(residual: torch.Tensor, budget: int) -> torch.Tensor:
    candidates = ranked(residual, capacity(CNN, budget))
    _, entries = encode_within(*candidates, CNN, budget)
    sent = torch.zeros(CNN)
    sent.numpy()[entries.indices] = entries.values
    residual -= sent
    return sent


def train(data: Path, rounds: int) -> tuple[list[Candidates], torch.Tensor]:
    """The candidates of every update in a federated run with error feedback, and one residual.

    The run is written out here so that the codec's figures do not move with the algorithms.
    """
    torch.manual_seed(0)
    digits = MNIST(data)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)),
    )
    for parameter in model.parameters():
        (nn.init.xavier_normal_ if parameter.dim() > 1 else nn.init.zeros_)(parameter)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(weights, model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    replica, residuals, held_back = weights.clone(), torch.zeros(DEVICES, CNN), torch.zeros(CNN)
    updates = []
    for number in track(range(rounds), "Training", transient=True):
        total, senders = torch.zeros(CNN), torch.zeros(CNN)
        for device, residual in enumerate(residuals):
            weights.copy_(replica)
            for step in range(4):
                batch = torch.randint(EXAMPLES, (32,)) + EXAMPLES * device
                optimizer.zero_grad()
                logits = model(digits.data[batch, None] / 255)
                nn.functional.cross_entropy(logits, digits.targets[batch]).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 2)
                optimizer.step()
                if step == 0:
                    mask = residual.abs() > residual[::97].abs().median()
                    weights += mask * (replica + residual - weights) * 0.05 / 1.01**number
            residual.mul_(0.97).add_(weights - replica)
            updates.append(ranked(residual, capacity(CNN, 128)))
            update = send(residual, UPLINK)
            total += update
            senders += update != 0
        held_back += total / senders.clamp(min=DEVICES / 5)
        replica += send(held_back, 2 * UPLINK)
    return updates, residuals[0]


def seconds(work: Callable[[], object]) -> float:
    """The median of five runs."""
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return float(np.median(times))


def report_small(updates: list[Candidates], budget: int) -> None:
    def encode() -> list:
        return [encode_within(*update, CNN, budget) for update in updates]

    payloads, sent = zip(*encode(), strict=True)
    counts = np.array([len(entries) for entries in sent])
    bits = np.array([interpolative.length(entries.indices, CNN) for entries in sent])
    stretches = np.array_split(np.arange(len(sent)), max(len(sent) // (20 * DEVICES), 1))
    worst = max(bits[stretch].sum() / counts[stretch].sum() for stretch in stretches)
    fleet = [payloads[number % len(payloads)] for number in range(5000)]
    encoding = seconds(encode) / len(sent)
    decoding = seconds(lambda: [decode(payload, CNN) for payload in payloads]) / len(sent)
    print(
        f"{budget} B: {counts.mean():.1f} entries in {np.mean([*map(len, payloads)]):.1f} B\n"
        f"  bits an index: {bits.sum() / counts.sum():.2f}; worst 20 rounds {worst:.2f}; "
        f"worst update {(bits / counts).max():.2f}\n"
        f"  encode {encoding * 1e6:.0f} us; decode {decoding * 1e6:.0f} us; "
        f"decode 5,000 together {seconds(lambda: decode_many(fleet, CNN)) * 1e3:.0f} ms"
    )


def report_large(name: str, candidates: Candidates, size: int, budget: int) -> None:
    signs, sent = encode_within(*candidates, size, budget)
    works = (
        partial(encode_within, *candidates, size, budget),
        partial(decode, signs, size),
        partial(encode_floats, sent, size),
        partial(decode, encode_floats(sent, size), size),
    )
    print(
        f"{name:9} {size:11,} {budget:9,} {len(signs) / budget:6.1%} {len(sent):9,} "
        f"{interpolative.length(sent.indices, size) / len(sent):5.2f}",
        *(f"{len(sent) / seconds(work) / 1e6:7.1f}" for work in works),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=300)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    updates, residual = train(arguments.data, arguments.rounds)
    for budget in (UPLINK, 128):
        report_small(updates, budget)

    print("\nMillions of entries a second, to encode and to decode signs, then floats:")
    print("indices       weights    budget   used   entries  bits  encode  decode  encode  decode")
    for budget in (6_000, 36_000, 90_000):
        report_large("real", ranked(residual, capacity(CNN, budget)), CNN, budget)
    rng = np.random.default_rng(0)
    for size, budget in ((4_000_000, 750_000), (36_000_000, 10**6), (360_000_000, 4 * 10**6)):
        indices = rng.permutation(np.unique(rng.integers(size, size=capacity(size, budget))))
        values = rng.standard_normal(len(indices), np.float32)
        report_large("scattered", (indices, values), size, budget)


if __name__ == "__main__":
    main()
