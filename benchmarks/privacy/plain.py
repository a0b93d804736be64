"""Dense FedAvg with DP-SGD on each device, written apart from the product to compare it with."""

from functools import cache

import dp_accounting
import torch
from dp_accounting.rdp import RdpAccountant

DELTA, STEPS = 1e-5, 4


@cache
def noise_for(epsilon, rate, steps):
    def event(noise):
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        return dp_accounting.SelfComposedDpEvent(step, steps)

    bracket = dp_accounting.ExplicitBracketInterval(0.9 if rate < 1 else 0.3, 50)
    return dp_accounting.calibrate_dp_mechanism(
        RdpAccountant, event, epsilon, DELTA, bracket, tol=1e-3
    )


def clipped_sums(weights, biases, inputs, labels, present, clip):
    """Every device at once. A linear layer's per-example norm is its input's times its error's."""
    seen = [inputs]
    for weight, bias in zip(weights, biases, strict=True):
        outputs = torch.baddbmm(bias, seen[-1], weight)
        seen.append(outputs.relu())
    errors = [outputs.softmax(2).scatter_add(2, labels[..., None], -torch.ones_like(outputs))]
    for weight, below in zip(weights[:0:-1], seen[-2:0:-1], strict=True):
        errors.insert(0, errors[0] @ weight.mT * (below > 0))
    layers = [*zip(seen, errors, strict=False)]
    squares = sum((x.norm(dim=2) ** 2 + 1) * error.norm(dim=2) ** 2 for x, error in layers)
    factors = ((clip / squares.sqrt()).clamp(max=1) * present)[..., None]
    sums = [(x.mT @ (error * factors), (error * factors).sum(1, True)) for x, error in layers]
    return [part for pair in zip(*sums, strict=True) for part in pair]


@torch.no_grad()
def train(case, epsilon, lr, clip, batch, seed=0, devices=10, rounds=200):
    """The test accuracy at the end."""
    torch.manual_seed(seed)
    model = case.model()
    linear, (inputs, labels) = [*model][::2], case.train
    count = len(labels) // devices
    rate = min(1, batch / count)
    noise = noise_for(epsilon, rate, rounds * STEPS) * clip
    shared = [layer.weight.T for layer in linear] + [layer.bias[None] for layer in linear]
    for _ in range(rounds):
        local = [tensor.expand(devices, -1, -1).contiguous() for tensor in shared]
        for _ in range(STEPS):
            draws = torch.rand(devices, count)
            draws, rows = draws.topk(int((draws < rate).sum(1).max()), largest=False, sorted=False)
            rows = rows * devices + torch.arange(devices)[:, None]
            split = local[: len(linear)], local[len(linear) :]
            sums = clipped_sums(*split, inputs[rows], labels[rows], draws < rate, clip)
            for tensor, total in zip(local, sums, strict=True):
                tensor -= lr / (rate * count) * total.add_(torch.randn_like(total), alpha=noise)
        for tensor, copies in zip(shared, local, strict=True):
            tensor.copy_(copies.mean(0))
    return accuracy_of(model, case)


def accuracy_of(model, case):
    return float((model(case.test[0]).argmax(1) == case.test[1]).float().mean())


def tune(case, epsilon):
    """Climb from a usual setting until no neighbour is better. Returns its accuracy and terms."""
    # So large that sampling wastes next to none of the budget.
    batch = round(len(case.train[1]) / 10 * 0.02 * epsilon**0.75)

    @cache
    def score(stride, clip):
        return train(case, epsilon, stride / clip, clip, batch)

    best, before = (0.2 if epsilon < 2 else 0.4, 1.0), None
    while best != before:
        before = stride, clip = best
        near = (stride * 2, clip), (stride / 2, clip), (stride, clip * 4), (stride, clip / 4)
        best = next((there for there in near if score(*there) > score(*best) + 0.001), best)
    return score(*best), best[0] / best[1], best[1], batch
