"""What a job is, and the losses, errors and splits that jobs share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flare_common.task import Task


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def share_wrong(model, x, y):
    return (model(x).argmax(1) != y).float().mean()


def squared_error(model, x, y):
    return F.mse_loss(model(x), y)


def rmse(model, x, y):
    return squared_error(model, x, y).sqrt()


def evenly(y, devices):
    return [torch.arange(device, len(y), devices) for device in range(devices)]


def halving(y, devices):
    """Each device has half as many examples as the one before."""
    return torch.arange(len(y)).tensor_split([len(y) - (len(y) >> d) for d in range(1, devices)])


def by_target(y, devices):
    """Each device has two stretches of the examples, which are sorted by their target."""
    shards = y.reshape(len(y), -1)[:, 0].argsort(stable=True).tensor_split(2 * devices)
    return [torch.cat(shards[device::devices]) for device in range(devices)]


def mlp(*widths, activation=nn.ReLU):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def sgd(lr, **options):
    return partial(torch.optim.SGD, lr=lr, **options)


def adam(lr, **options):
    return partial(torch.optim.AdamW, lr=lr, **{"weight_decay": 0, "fused": True} | options)


@dataclass(frozen=True)
class Job:
    """`data` gives shuffled inputs and targets from the data folder. A fifth is held out."""

    data: Callable
    model: Callable
    optimizer: Callable
    loss: Callable = cross_entropy
    error: Callable = share_wrong
    devices: int = 4
    rounds: int = 200
    split: Callable = evenly
    presence: float = 1.0
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def uses_sgd(self):
        weights = [torch.zeros(1) for _ in range(8)]
        return isinstance(self.optimizer(weights), torch.optim.SGD)

    def task(self, folder) -> Task:
        x, y = self.data(folder)
        held = len(y) // 5
        shares = [rows + held for rows in self.split(y[held:], self.devices)]
        return Task(
            model=lambda site: self.model(),
            train_data=lambda site: TensorDataset(x[shares[site.index]], y[shares[site.index]]),
            # As one example, since an error such as the RMSE is no mean over batches.
            test_data=lambda site: TensorDataset(x[None, :held], y[None, :held]),
            loss=lambda model, batch: self.loss(model, *batch),
            optimizer=lambda model, site: self.optimizer(
                [weight for weight in model.parameters() if weight.requires_grad]
            ),
            metrics=lambda model, batch: {"error": self.error(model, batch[0][0], batch[1][0])},
        )
