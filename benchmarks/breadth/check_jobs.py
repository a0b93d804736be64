"""Jobs on which drafts of the algorithm were checked."""

from functools import partial

import torch
from sklearn import datasets
from torch import nn
from torch.nn import functional as F

from benchmarks.breadth import data
from benchmarks.breadth.design_jobs import REGRESSION, NextCharacter
from benchmarks.breadth.job import Job, adam, by_target, cross_entropy, halving, mlp, sgd


def wines(folder):
    """Forina's chemical analyses, as measured."""
    return data.table(*datasets.load_wine(return_X_y=True))


def small_digits(folder):
    """Alpaydin and Kaynak's 8 × 8 digits, with pixels from 0 to 16."""
    x, y = data.table(*datasets.load_digits(return_X_y=True))
    return x.view(-1, 1, 8, 8), y


def tides(folder):
    """Twelve readings of two waves, in thousandths, and the next."""
    time = torch.arange(4000.0)
    noise = 0.1 * torch.randn(4000, generator=data.generator())
    rows = (1e-3 * ((time / 3).sin() + 0.5 * (time / 7.7).sin() + noise)).unfold(0, 13, 1)
    return data.shuffled(1e3 * rows[:, :-1], rows[:, -1:])


def counts(folder):
    x = torch.randn(3000, 20, generator=(draw := data.generator()))
    rates = (1 + 0.5 * x[:, :1] * x[:, 1:2].tanh() + 0.3 * x[:, 2:3]).exp()
    return x, torch.poisson(rates, generator=draw)


def deviance(model, x, y):
    logs = model(x)
    return 2 * (logs.exp() - y + torch.xlogy(y, y) - y * logs).mean()


class Transformer(nn.Module):
    """One causal block that predicts each next character."""

    def __init__(self, width=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(65, width), nn.Linear(width, 65)
        self.places = nn.Parameter(torch.zeros(12, width))
        self.block = nn.TransformerEncoderLayer(width, 2, 64, 0, batch_first=True, norm_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(12)
        return self.head(self.block(self.embed(x) + self.places, mask, is_causal=True)).mT


class Variational(nn.Module):
    """An autoencoder whose code is drawn at random. Its loss is summed over the pixels."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = mlp(196, 48, 16), mlp(8, 48, 196)

    def loss(self, x, _):
        mean, log_spread = self.encode(x).chunk(2, 1)
        logits = self.decode(mean + log_spread.exp() * torch.randn_like(mean))
        divergence = (mean**2 + (2 * log_spread).exp() - 1) / 2 - log_spread
        misfit = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        return (misfit + divergence.sum()) / len(x)


def normalised_cnn():
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(16 * 36, 10))


FEW = {"batch_size": 16}
JOBS = {
    "transformer": Job(
        data.characters,
        Transformer,
        adam(3e-3, weight_decay=0.01),
        error=cross_entropy,
        devices=3,
        rounds=80,
        settings=FEW,
    ),
    "lstm-absent": Job(
        data.characters,
        partial(NextCharacter, nn.LSTM),
        sgd(1.0, momentum=0.5),
        error=cross_entropy,
        devices=6,
        presence=0.34,
        rounds=100,
        settings=FEW,
    ),
    "vae": Job(
        data.digits_alone, Variational, adam(2e-3), Variational.loss, Variational.loss, rounds=100
    ),
    "batchnorm-skew": Job(
        small_digits,
        normalised_cnn,
        sgd(0.02, momentum=0.9, nesterov=True),
        devices=5,
        rounds=60,
        split=by_target,
    ),
    "tiny-targets": Job(tides, lambda: mlp(12, 1), sgd(0.05), **REGRESSION, devices=2),
    "poisson": Job(
        counts,
        lambda: mlp(20, 64, 1, activation=nn.Tanh),
        sgd(0.02),
        deviance,
        deviance,
        devices=30,
        presence=0.2,
        rounds=100,
    ),
    "raw-rmsprop": Job(
        wines,
        lambda: mlp(13, 64, 3),
        partial(torch.optim.RMSprop, lr=3e-4),
        error=cross_entropy,
        devices=3,
        split=halving,
    ),
}
