"""The jobs on which the default algorithm was designed."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.breadth import data
from benchmarks.breadth.job import (
    Job,
    adam,
    by_target,
    cross_entropy,
    halving,
    mlp,
    rmse,
    sgd,
    squared_error,
)


class LowRank(nn.Module):
    """A frozen layer with a LoRA adapter."""

    def __init__(self, width, rank=8):
        super().__init__()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, rank, False), nn.Linear(rank, width, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + 2 * self.up(self.down(x))


class AdaptedAttention(nn.Module):
    """Frozen attention, adapters on its queries and values, and a new head."""

    def __init__(self, width=32):
        super().__init__()
        self.query, self.value = LowRank(width), LowRank(width)
        self.key = nn.Linear(width, width).requires_grad_(False)
        self.head = mlp(width, 128, 4, activation=nn.Tanh)

    def forward(self, x):
        attention = (self.query(x) @ self.key(x).mT / x.shape[-1] ** 0.5).softmax(-1)
        return self.head((x + attention @ self.value(x)).mean(1))


class Gan(nn.Module):
    """A generator and its critic, under one optimiser."""

    def __init__(self):
        super().__init__()
        self.forge, self.judge = mlp(4, 32, 2), mlp(2, 32, 1, activation=nn.LeakyReLU)

    def loss(self, real, _):
        fake = self.forge(torch.randn(len(real), 4))
        judging = F.softplus(-self.judge(real)) + F.softplus(self.judge(fake.detach()))
        self.judge.requires_grad_(False)
        forging = F.softplus(-self.judge(fake))
        self.judge.requires_grad_(True)
        return (judging + forging).mean()

    def error(self, real, _):
        """How far the forgeries' mean and spread are from the data's."""
        fake = self.forge(torch.randn(2000, 4, generator=data.generator()))
        return torch.cat([fake.mean(0) - real.mean(0), fake.std(0) - real.std(0)]).norm()


class Factors(nn.Module):
    """A vector for each user and item, whose product is the rating."""

    def __init__(self):
        super().__init__()
        self.vectors = nn.Parameter(0.1 * torch.randn(2, 200, 8))

    def forward(self, pairs):
        return (self.vectors[0, pairs[..., 0]] * self.vectors[1, pairs[..., 1]]).sum(-1)


class NextCharacter(nn.Module):
    """Scores for the character after each, from a recurrent layer."""

    def __init__(self, layer=nn.GRU):
        super().__init__()
        self.embed, self.head = nn.Embedding(65, 16), nn.Linear(48, 65)
        self.recur = layer(16, 48, batch_first=True)

    def forward(self, x):
        return self.head(self.recur(self.embed(x))[0]).mT


def two_rates(weights):
    return adam(1e-3, betas=(0.5, 0.999))(
        [{"params": weights[:4]}, {"params": weights[4:], "lr": 2e-3}]
    )


def bag_of_words():
    bag = nn.EmbeddingBag(data.WORDS, 8)
    nn.init.normal_(bag.weight, std=0.1)
    return nn.Sequential(bag, nn.Linear(8, 4))


def segmenter():
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(8, 2, 1))


REGRESSION = {"loss": squared_error, "error": rmse}
JOBS = {
    "prices": Job(data.prices, lambda: mlp(100, 1), sgd(0.02), **REGRESSION, split=halving),
    "autoencoder": Job(
        data.digits_alone, lambda: mlp(196, 128, 24, 128, 196), adam(2e-3), **REGRESSION
    ),
    "lora": Job(data.embedded_passages, AdaptedAttention, adam(2e-3), rounds=60, split=by_target),
    "raw-features": Job(data.tumours, lambda: mlp(30, 32, 2), adam(1e-3), rounds=300),
    "gan": Job(data.blob, Gan, two_rates, Gan.loss, Gan.error),
    "factorisation": Job(data.ratings, Factors, sgd(2.0), **REGRESSION),
    "bag-of-words": Job(data.passages, bag_of_words, sgd(2.0)),
    "gru": Job(
        data.characters, NextCharacter, adam(5e-3), error=cross_entropy, devices=2, rounds=100
    ),
    "segmentation": Job(
        data.strokes, segmenter, sgd(0.1), devices=3, rounds=80, settings={"batch_size": 8}
    ),
    "momentum-skew": Job(
        data.digits,
        lambda: mlp(196, 64, 10),
        sgd(0.05, momentum=0.9, weight_decay=1e-3),
        devices=10,
        rounds=100,
        split=by_target,
    ),
    "friedman": Job(data.friedman, lambda: mlp(10, 64, 64, 1), sgd(3e-3), **REGRESSION, devices=2),
    "hundred-devices": Job(
        data.digits, lambda: mlp(196, 10), sgd(0.1), devices=100, presence=0.1, rounds=100
    ),
    "diabetes": Job(data.diabetes, lambda: mlp(10, 32, 1), sgd(3e-4), **REGRESSION),
    "overfitting": Job(data.digits, lambda: mlp(196, 256, 10), sgd(0.3), error=cross_entropy),
}
