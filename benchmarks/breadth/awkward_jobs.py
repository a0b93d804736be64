"""Jobs with awkward data, losses or fleets."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.breadth import data
from benchmarks.breadth.design_jobs import REGRESSION
from benchmarks.breadth.job import Job, adam, by_target, cross_entropy, halving, mlp, sgd


def pressures(folder):
    """Pascals, which vary by a thousandth of their size."""
    x, y = data.friedman(folder)
    return x, 101_325 + 20 * y


def similar_features(folder):
    """Like a frozen encoder's: most of each vector is the same for every example."""
    images, labels = data.digits(folder)
    weights = torch.randn(196, 384, generator=(draw := data.generator())) / 20
    return (images @ weights + torch.randn(384, generator=draw)).tanh(), labels


def rare_faults(folder):
    """One example in twenty is positive."""
    x = torch.randn(6000, 40, generator=(draw := data.generator()))
    risk = x[:, 0] * x[:, 1] + x[:, 2] + 0.5 * torch.randn(6000, generator=draw)
    return x, (risk > risk.quantile(0.95)).long()


def raw_pixels(folder):
    images, labels = data.digits(folder)
    return 255 * images, labels


def policy_gradient(model, x, y):
    """A guess is rewarded if it is right. The loss's value is noise around zero."""
    policy = torch.distributions.Categorical(logits=model(x))
    rewards = ((guesses := policy.sample()) == y).float()
    return -(policy.log_prob(guesses) * (rewards - rewards.mean())).mean()


def hinge(model, x, y):
    return F.multi_margin_loss(model(x), y)


def absolute_error(model, x, y):
    return F.l1_loss(model(x), y)


class Residual(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width))

    def forward(self, x):
        return x + self.branch(x)


def residual_network():
    return nn.Sequential(nn.Linear(196, 48), *(Residual() for _ in range(4)), nn.Linear(48, 10))


classifier = partial(mlp, 196, 128, 10)
JOBS = {
    "offset-targets": Job(pressures, lambda: mlp(10, 1), sgd(0.1), **REGRESSION, rounds=100),
    "skewed-head": Job(
        similar_features, lambda: mlp(384, 10), adam(2e-3), devices=5, rounds=60, split=by_target
    ),
    "rare-class": Job(
        rare_faults, lambda: mlp(40, 128, 2), sgd(0.2), error=cross_entropy, rounds=100
    ),
    "raw-pixels": Job(raw_pixels, classifier, sgd(1e-3), devices=3, rounds=100),
    "policy-gradient": Job(data.digits, classifier, sgd(0.5), policy_gradient, rounds=100),
    "hinge": Job(data.digits, classifier, sgd(0.3), hinge, rounds=80, split=halving),
    "absolute-error": Job(
        data.friedman, lambda: mlp(10, 200, 100, 1), adam(3e-3), *[absolute_error] * 2, rounds=80
    ),
    "residual": Job(data.digits, residual_network, sgd(0.05, momentum=0.9), devices=3, rounds=80),
    "one-step": Job(data.digits, classifier, sgd(0.2), settings={"steps": 1}),
    "tiny-batches": Job(data.digits, classifier, sgd(0.05), rounds=100, settings={"batch_size": 2}),
    "fifty-present": Job(data.digits, classifier, sgd(0.1), devices=50, rounds=40, split=by_target),
}
