"""Friedman's first regression problem (Annals of Statistics 19, 1991), in its own units.

With task.skewed, each device sees its own stretch of the first input.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def model(site):
    return nn.Sequential(
        nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def optimizer(model, site):
    return torch.optim.Adam(model.parameters(), lr=0.003)


def train_data(site):
    stretch = (site.index, site.count) if site.options.get("skewed") else (0, 1)
    return examples(500, 1 + site.index, *stretch)


def test_data(site):
    return examples(1000, 0, 0, 1)


def examples(count, seed, part, parts):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(10, count, generator=generator)
    x[0] = (part + x[0]) / parts
    y = 10 * (torch.pi * x[0] * x[1]).sin() + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    y += torch.randn(count, generator=generator)
    return TensorDataset(2 * x.T - 1, y[:, None])
