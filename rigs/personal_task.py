"""A shared body and a personal head, on devices of which every second one swaps the labels."""

from collections import OrderedDict

import torch
from torch import nn
from torch.utils.data import TensorDataset

personal = ["head.*"]


def model(site):
    head = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 2))
    return nn.Sequential(OrderedDict(body=nn.Linear(6, 12), bend=nn.Tanh(), head=head))


def optimizer(model, site):
    return torch.optim.RMSprop(model.parameters(), 0.005)


def train_data(site, seed=0):
    generator = torch.Generator().manual_seed(seed + site.index)
    sides = torch.randint(2, (200,), generator=generator)
    inputs = torch.randn(200, 6, generator=generator) + 2.5 * sides[:, None]
    return TensorDataset(inputs, (sides + site.index) % 2)


def validation_data(site):
    return train_data(site, seed=1000)
