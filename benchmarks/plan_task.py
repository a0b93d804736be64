"""A task with all that costs traffic, BatchNorm and evaluation on devices, and quick steps."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES, UNITS, CLASSES = 200, 256, 10


def model(site):
    hidden = nn.Linear(FEATURES, UNITS), nn.BatchNorm1d(UNITS), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(UNITS, CLASSES))


def train_data(site):
    return points(100, seed=2 * site.index)


def validation_data(site):
    return points(50, seed=2 * site.index + 1)


def points(count, seed):
    teacher = torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(99))
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs @ teacher).argmax(1))
