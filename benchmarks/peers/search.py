"""The peers' best steps and compression, from their own arithmetic in one process with no sockets.

    .venv-nvflare/bin/python -m benchmarks.peers.search --data DIR --job cifar --steps 63 189 378

`adaquant` is nvflare's own quantiser, applied as its filters apply it. Bytes are payload alone.
"""

import argparse
import time

import torch
from nvflare.app_opt.pt.quantization.ada_quant import AdaQuantizer

from benchmarks.peers.jobs import JOBS
from benchmarks.peers.learning import Learner, Scorer, first_model

COMPRESSIONS = "adaquant", "none"


def sent(tensors, compression):
    """The tensors as they arrive, and the bytes that they took."""
    arrived, size, quantiser = {}, 0, AdaQuantizer()
    for name, tensor in tensors.items():
        coded, state = (tensor, {}) if compression == "none" else quantiser.quantize(tensor)
        size += state.get("compressed_tensor", coded).nbytes
        decoded = quantiser.dequantized(torch.as_tensor(coded), state) if state else tensor
        arrived[name] = decoded.to(torch.float32, copy=True)
    return arrived, size


def fedavg(job, learners, scorer, steps, compression, most_rounds):
    """Yield each round's accuracy, and a device's mean bytes so far."""
    weights, moved = first_model(job).state_dict(), 0
    for round in range(1, most_rounds + 1):
        start, size = sent(weights, compression)
        changes = []
        for learner in learners:
            trained = learner.train(start, round, steps)
            change, up = sent({name: trained[name] - start[name] for name in start}, compression)
            changes.append(change)
            moved += size + up
        weights = {k: w + torch.stack([c[k] for c in changes]).mean(0) for k, w in weights.items()}
        yield round, scorer.accuracy(weights), moved / len(learners)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--job", choices=JOBS, required=True)
    parser.add_argument("--steps", type=int, nargs="+", required=True)
    parser.add_argument("--compression", choices=COMPRESSIONS, nargs="+", default=COMPRESSIONS)
    parser.add_argument("--devices", type=int, default=10)
    parser.add_argument("--most-rounds", type=int, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    job, count = options.job, options.devices
    learners = [Learner(job, options.data, index, count, tuned=True) for index in range(count)]
    scorer = Scorer(job, options.data)
    for compression in options.compression:
        for steps in options.steps:
            began = time.process_time()
            rounds = fedavg(job, learners, scorer, steps, compression, options.most_rounds)
            for round, accuracy, size in rounds:
                print(
                    f"{compression}, {steps} steps, round {round}: {accuracy:.1%}, {size:,.0f} B, "
                    f"{time.process_time() - began:.0f} s of processor time",
                    flush=True,
                )
                if accuracy >= JOBS[job].target:
                    break


if __name__ == "__main__":
    main()
