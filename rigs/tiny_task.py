"""A task that trains in milliseconds: three clouds of points."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES = 20


def model(site):
    width = site.options.get("width", 32)
    return nn.Sequential(nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, 3))


def train_data(site):
    return points(200, seed=1 + site.index)


def test_data(site):
    return points(300, seed=0)


def points(count, seed):
    centres = torch.randn(3, FEATURES, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    noise = torch.randn(count, FEATURES, generator=generator)
    return TensorDataset(centres[labels] + noise, labels)
