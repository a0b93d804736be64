"""More kinds of loss, layer and optimiser."""

from functools import partial

import torch
from sklearn import datasets
from torch import nn
from torch.nn import functional as F

from benchmarks.breadth import data
from benchmarks.breadth.design_jobs import REGRESSION
from benchmarks.breadth.job import Job, adam, by_target, cross_entropy, halving, mlp, sgd


def noisy_digits(folder):
    clean = data.digits(folder)[0][:1500].view(-1, 1, 14, 14)
    return clean + 0.3 * torch.randn(clean.shape, generator=data.generator()), clean


def digit_rows(folder):
    images, labels = data.digits(folder)
    return images.view(-1, 14, 14), labels


def topics(folder):
    x, y = datasets.make_multilabel_classification(3000, 100, n_classes=8, random_state=0)
    return data.table(x, y.astype(float))


def delays(folder):
    """Milliseconds, with a long tail."""
    x = torch.randn(3000, 12, generator=(draw := data.generator()))
    return x, 300 * (
        0.4 * x[:, :1] - 0.3 * x[:, 1:2] + 0.5 * torch.randn(3000, 1, generator=draw)
    ).exp()


def readings(folder):
    """Small readings whose noise depends on the input, so that their log loss is negative."""
    x = torch.rand(3000, 6, generator=(draw := data.generator())) * 2 - 1
    noise = 0.05 * x[:, 2:3].exp() * torch.randn(3000, 1, generator=draw)
    return x, 0.3 * x[:, :1] * x[:, 1:2] + noise


def neighbours(folder):
    words = data.words(folder)[:40_001].clamp(max=499)
    return data.shuffled(words[:-1], words[1:], 10_000)


def pinball(model, x, y):
    error = y - model(x)
    return torch.maximum(0.9 * error, -0.1 * error).mean()


def each_label(model, x, y):
    return F.binary_cross_entropy_with_logits(model(x), y)


def gaussian_loss(model, x, y):
    mean, log_spread = model(x).chunk(2, 1)
    return (log_spread + ((y - mean) / log_spread.exp()).square() / 2).mean()


def contrast(model, x, _):
    """Each image's top half must find its bottom half, among 32."""
    top = torch.arange(196) < 98
    halves = (F.normalize(model(x * mask), dim=1).unfold(0, 32, 32) for mask in (top, ~top))
    scores = 5 * next(halves).mT @ next(halves)
    return F.cross_entropy(scores, torch.arange(32).expand(len(scores), -1))


class RowByRow(nn.Module):
    """A plain recurrent network that reads an image from the top."""

    def __init__(self):
        super().__init__()
        self.recur, self.head = nn.RNN(14, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.recur(x)[1][0])


def denoiser():
    return nn.Sequential(nn.Conv2d(1, 12, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(12, 1, 4, 2, 1))


def normalised_mlp():
    return nn.Sequential(nn.Linear(196, 96), nn.LayerNorm(96), nn.SiLU(), nn.Linear(96, 10))


JOBS = {
    "denoiser": Job(noisy_digits, denoiser, adam(5e-3), **REGRESSION, devices=3, rounds=60),
    "quantile": Job(
        delays, lambda: mlp(12, 48, 1), adam(0.05), pinball, pinball, rounds=60, split=halving
    ),
    "multilabel": Job(
        topics, lambda: mlp(100, 64, 8), sgd(0.1, momentum=0.8), each_label, each_label, rounds=80
    ),
    "contrastive": Job(
        data.digits, lambda: mlp(196, 64, 16), sgd(0.2), contrast, contrast, devices=3, rounds=80
    ),
    "word-vectors": Job(
        neighbours,
        lambda: nn.Sequential(nn.Embedding(500, 12), nn.Linear(12, 500)),
        partial(torch.optim.Adagrad, lr=0.1),
        error=cross_entropy,
        devices=3,
        rounds=80,
    ),
    "rnn": Job(digit_rows, RowByRow, sgd(0.1), devices=2, rounds=100),
    "many-steps": Job(
        data.digits,
        lambda: mlp(196, 256, 10),
        sgd(0.1),
        devices=5,
        rounds=20,
        split=by_target,
        settings={"steps": 32},
    ),
    "wide-regression": Job(
        data.friedman,
        lambda: mlp(10, 300, 300, 1),
        sgd(1e-3, momentum=0.9),
        **REGRESSION,
        devices=3,
        rounds=80,
    ),
    "negative-loss": Job(
        readings,
        lambda: mlp(6, 48, 2),
        sgd(5e-3),
        gaussian_loss,
        lambda *arguments: gaussian_loss(*arguments).exp(),
        devices=2,
        rounds=100,
    ),
    "layernorm-absent": Job(
        data.digits,
        normalised_mlp,
        adam(2e-3, weight_decay=0.1),
        devices=20,
        presence=0.2,
        rounds=80,
    ),
}
