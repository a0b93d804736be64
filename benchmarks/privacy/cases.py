"""Three small jobs. Each is a stack of linear layers on a table of floats, held in memory."""

import csv
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, models, transforms

from flare_common import Task

BACKBONE = "timm/resnet18.a1_in1k"


class Case(NamedTuple):
    train: tuple[torch.Tensor, torch.Tensor]
    test: tuple[torch.Tensor, torch.Tensor]
    widths: tuple[int, ...]

    def model(self, site=None):
        layers = [part for pair in pairwise(self.widths) for part in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    def share(self, index, count):
        return [tensor[index::count][: len(tensor) // count] for tensor in self.train]

    def task(self):
        """With the default optimiser and settings."""
        return Task(
            self.model,
            lambda site: TensorDataset(*self.share(site.index, site.count)),
            lambda site: TensorDataset(*self.test),
        )


def mnist(data):
    """All 60,000 images, at 14 × 14."""

    def part(train):
        digits = datasets.MNIST(data, train)
        return nn.functional.avg_pool2d(digits.data / 255, 2).flatten(1), digits.targets

    return Case(part(True), part(False), (196, 32, 10))


def cifar(data):
    """A head on a frozen ResNet-18, whose outputs for 20,000 + 4,000 images are worked out once."""
    if not (cache := Path(data, "cifar10-resnet18.pt")).exists():
        torch.save([_features(Path(data, "cifar10-images", p), n) for p, n in CIFAR.items()], cache)
    return Case(*torch.load(cache), (512, 10))


CIFAR = {"train": 20_000, "test": 4_000}


@torch.no_grad()
def _features(folder, count):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    backbone = models.resnet18()
    backbone.load_state_dict(load_file(hf_hub_download(BACKBONE, "model.safetensors")))
    backbone.fc = nn.Identity()
    backbone.eval().to(memory_format=torch.channels_last)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = transforms.Compose([transforms.Resize(64), transforms.ToTensor(), normalise])
    images = datasets.ImageFolder(folder, prepare)
    chosen = Subset(images, np.random.default_rng(0).permutation(len(images))[:count].tolist())
    parts = [(backbone(inputs), labels) for inputs, labels in DataLoader(chosen, 100)]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def adult(data):
    """UCI Adult's adult.data: 26,000 rows to train on and 6,561 to test."""
    with Path(data, "adult.data").open() as file:
        *columns, income = map(np.array, zip(*filter(None, csv.reader(file)), strict=True))
    parts = []
    for column in columns:
        if column[0].strip().isdecimal():
            numbers = column.astype(float)[:, None]
            parts.append((numbers - numbers.mean()) / numbers.std())
        else:
            parts.append(column[:, None] == np.unique(column))
    rows, labels = torch.tensor(np.hstack(parts)).float(), torch.tensor(income == " >50K").long()
    train, test = (rows[:26_000], labels[:26_000]), (rows[26_000:], labels[26_000:])
    return Case(train, test, (rows.shape[1], 32, 2))


CASES = {"mnist": mnist, "cifar": cifar, "adult": adult}
