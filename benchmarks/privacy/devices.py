"""`privacy_unit=device` by the size of the fleet, beside dense FedAvg with its clip and noise.

python -m benchmarks.privacy.devices --data DIR [--devices 1000 100] [--rounds 20]
"""

import argparse
import tempfile
from pathlib import Path

import torch

import flare_lab
from benchmarks.privacy import plain
from benchmarks.privacy.cases import mnist
from flare_common.privacy.accounting import Mechanism
from flare_common.privacy.noise import sum_spread
from flare_server.storage.journal import journal_path, reading_journal

EPSILON, EXAMPLES = 8, 60


def flare(case, devices, rounds):
    """The accuracy, the last clip and the noise in clips."""
    terms = {"epsilon": EPSILON, "privacy_unit": "device", "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        lines = flare_lab.simulate(case.task(), devices, rounds, run=folder, **terms).history
        with reading_journal(journal_path(Path(folder))) as journal:
            noise = Mechanism.of(max(journal.facts.draws, key=journal.facts.draws.get)).noise
            return lines[-1]["metrics"]["accuracy"], journal.facts.update_clip, sum_spread(noise)


@torch.no_grad()
def dense(case, devices, rounds, clip, noise):
    """With no clip, it takes each round's exact median norm."""
    torch.manual_seed(0)
    model = case.model()
    inputs, labels = (tensor.view(devices, EXAMPLES, *tensor.shape[1:]) for tensor in case.train)
    shared = [model[0].weight.T, model[0].bias[None]]
    for _ in range(rounds):
        local = [tensor.expand(devices, -1, -1).contiguous() for tensor in shared]
        for rows in (torch.randperm(EXAMPLES)[:32] for _ in range(plain.STEPS)):
            sums = plain.clipped_sums(
                local[:1], local[1:], inputs[:, rows], labels[:, rows], 1, 1e9
            )
            local = [tensor - 0.1 / 32 * total for tensor, total in zip(local, sums, strict=True)]
        changes = [own - tensor for own, tensor in zip(local, shared, strict=True)]
        norms = torch.cat(changes, 1).norm(dim=(1, 2), keepdim=True)
        bound = clip or float(norms.median())
        for tensor, change in zip(shared, changes, strict=True):
            total = (change * (bound / norms).clamp(max=1)).sum(0)
            tensor += (total + noise * bound * torch.randn_like(total)) / devices
    return plain.accuracy_of(model, case)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--devices", nargs="+", type=int, default=[1000, 300, 100, 30])
    parser.add_argument("--rounds", type=int, default=20)
    given = parser.parse_args()
    whole = mnist(given.data)._replace(widths=(196, 10))
    for devices in given.devices:
        case = whole._replace(train=[tensor[: devices * EXAMPLES] for tensor in whole.train])
        accuracy, clip, noise = flare(case, devices, given.rounds)
        same, own, exact = (
            dense(case, devices, given.rounds, *terms)
            for terms in ((clip, noise), (0, noise), (0, 0))
        )
        print(
            f"{devices} devices: {accuracy:.4f}, clip {clip:.3g}, noise {noise:.3g}. Dense: "
            f"{same:.4f} with the same, {own:.4f} with its own clip, {exact:.4f} with no noise.",
            flush=True,
        )


if __name__ == "__main__":
    main()
