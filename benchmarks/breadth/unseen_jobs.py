"""Jobs that had no say in the algorithm. Whoever tunes on one must move it, and write another."""

from functools import partial

import torch
from sklearn import datasets
from torch import nn
from torch.nn import functional as F

from benchmarks.breadth import data
from benchmarks.breadth.check_jobs import small_digits
from benchmarks.breadth.design_jobs import REGRESSION, LowRank
from benchmarks.breadth.job import Job, adam, by_target, halving, mlp, sgd
from benchmarks.breadth.later_jobs import digit_rows, each_label


def one_stretch(y, devices):
    return y.reshape(len(y), -1)[:, 0].argsort(stable=True).tensor_split(devices)


def mostly_own_class(y, devices):
    draw = data.generator()
    strays = torch.rand(len(y), generator=draw) < 0.3
    holders = torch.where(strays, torch.randint(devices, y.shape, generator=draw), y % devices)
    return [(holders == device).nonzero()[:, 0] for device in range(devices)]


def mislabelled(folder):
    images, labels = data.digits(folder)
    wrong = torch.rand(len(labels), generator=data.generator()) < 0.2
    return images, torch.where(wrong, labels.roll(1), labels)


def many_classes(folder):
    centres = torch.randn(100, 32, generator=(draw := data.generator()))
    labels = torch.randint(100, (5000,), generator=draw)
    return centres[labels] + 1.5 * torch.randn(5000, 32, generator=draw), labels


def clicks(folder):
    pairs, liking = data.ratings(folder)
    return pairs + torch.tensor([0, 200]), (liking[:, None] > 0).float()


def few_causes(folder):
    return data.table(*datasets.make_regression(2000, 1000, noise=20, random_state=0))


def moons(folder):
    return data.table(*datasets.make_moons(3000, noise=0.25, random_state=0))


def vibrations(folder):
    """Noisy waves of four frequencies, in any phase."""
    kinds = torch.randint(4, (2000,), generator=(draw := data.generator()))
    phases = 6.3 * torch.rand(2000, 1, generator=draw)
    waves = (torch.arange(48) * (0.4 + 0.15 * kinds[:, None]) + phases).sin()
    return (waves + torch.randn(2000, 48, generator=draw))[:, None], kinds


def outliers(folder):
    x, y = data.friedman(folder)
    return x, y + torch.empty_like(y).cauchy_(generator=data.generator())


def lower_halves(folder):
    return data.digits(folder)[0].chunk(2, 1)


def huber(model, x, y):
    return F.huber_loss(model(x), y)


def focal(model, x, y):
    losses = F.cross_entropy(model(x), y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def smoothed(model, x, y):
    return F.cross_entropy(model(x), y, label_smoothing=0.2)


def summed(model, x, y):
    return F.cross_entropy(model(x), y, reduction="sum")


def diffusion(model, x, _):
    """Tell the noise from a point that holds a random share of it."""
    draw = None if model.training else data.generator()
    share, noise = torch.rand(len(x), 1, generator=draw), torch.randn(x.shape, generator=draw)
    mixed = (1 - share).sqrt() * x + share.sqrt() * noise
    return F.mse_loss(model(torch.cat([mixed, share], 1)), noise)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(196, 4), nn.Linear(196, 40)

    def forward(self, x):
        return (self.gate(x).softmax(1)[:, None] @ self.experts(x).view(-1, 4, 10))[:, 0]


class RowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(14, 24), nn.Linear(14 * 24, 10)
        self.attend = nn.MultiheadAttention(24, 2, batch_first=True)

    def forward(self, x):
        x = self.embed(x)
        return self.head((x + self.attend(x, x, x, need_weights=False)[0]).flatten(1))


def adapted():
    return nn.Sequential(LowRank(196, 4), nn.Tanh(), LowRank(196, 4), nn.Linear(196, 10))


def recommender():
    return nn.Sequential(nn.Embedding(400, 8), nn.Flatten(), mlp(16, 64, 1))


def wave_network():
    layers = nn.Conv1d(1, 16, 9), nn.ReLU(), nn.Conv1d(16, 16, 5), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4))


def grouped_cnn():
    layers = nn.Conv2d(1, 24, 3), nn.GroupNorm(4, 24), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(24 * 9, 10))


def dropping():
    return nn.Sequential(nn.Linear(196, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 10))


short = partial(Job, rounds=80)
digits, classifier = partial(short, data.digits), partial(mlp, 196, 96, 10)
JOBS = {
    "one-label": digits(classifier, sgd(0.05), devices=10, split=one_stretch),
    "adapters-skew": digits(adapted, adam(3e-3), devices=5, split=mostly_own_class),
    "mislabelled": short(mislabelled, classifier, sgd(0.2)),
    "hundred-classes": short(many_classes, lambda: mlp(32, 100), adam(0.01), split=by_target),
    "clicks": Job(clicks, recommender, adam(0.01), each_label, each_label, devices=3),
    "few-causes": short(few_causes, lambda: mlp(1000, 1), sgd(0.01), **REGRESSION),
    "moons": short(moons, lambda: mlp(2, 32, 32, 2), sgd(0.1), devices=2, split=halving),
    "vibrations": short(vibrations, wave_network, adam(5e-3), devices=3),
    "outliers": short(outliers, lambda: mlp(10, 128, 1), sgd(0.05, momentum=0.9), huber, huber),
    "inpainting": short(lower_halves, lambda: mlp(98, 64, 98), sgd(2.0), **REGRESSION),
    "focal": digits(classifier, partial(torch.optim.NAdam, lr=2e-3), focal, devices=2),
    "smoothed": digits(classifier, sgd(0.1, weight_decay=0.01), smoothed, devices=3),
    "summed-loss": digits(classifier, sgd(5e-3), summed, devices=8, presence=0.5),
    "diffusion": short(moons, lambda: mlp(3, 96, 96, 2), adam(2e-3), diffusion, diffusion),
    "experts": digits(Experts, sgd(0.3), devices=6, split=mostly_own_class),
    "attention": short(digit_rows, RowAttention, sgd(0.1, momentum=0.5), devices=2),
    "groupnorm-skew": short(small_digits, grouped_cnn, adam(3e-3), split=by_target),
    "dropout": digits(dropping, partial(torch.optim.Adadelta, lr=1), devices=3),
    "deep-tanh": digits(lambda: mlp(196, *[48] * 5, 10, activation=nn.Tanh), sgd(0.1), devices=2),
    "sorted-targets": short(
        data.friedman, lambda: mlp(10, 128, 64, 1), adam(3e-3), **REGRESSION, split=one_stretch
    ),
    "absent-skew": digits(classifier, adam(2e-3), devices=40, presence=0.15, split=by_target),
}
