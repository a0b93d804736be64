"""Foresee a pump's failure from a table of raw readings, in which few rows are failures."""

import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import (
    BinaryAUROC,
    BinaryAveragePrecision,
    BinaryConfusionMatrix,
    BinaryRecall,
)

# Each feature's usual value and spread, from the data sheet. The model scales by these, so every
# device does so alike, and the exported model takes readings as they were measured.
FEATURES = {
    "speed_rpm": (2900, 150),
    "pressure_pa": (400_000, 50_000),
    "temperature_c": (60, 10),
    "vibration_m": (0.000_05, 0.000_02),
    "hours_run": (10_000, 6000),
}
FAILURE_WEIGHT = 20.0
"""About how many sound rows there are to each failure."""
HELD_OUT_EVERY = 4

settings = {"batch_size": 64, "eval_every": 10, "best": "auc", "patience": 5}


class Classifier(nn.Module):
    """Gives the logit of a failure."""

    def __init__(self):
        super().__init__()
        usual, spread = torch.tensor(list(FEATURES.values())).T
        self.register_buffer("usual", usual.clone(), persistent=False)
        self.register_buffer("spread", spread.clone(), persistent=False)
        self.layers = nn.Sequential(nn.Linear(len(FEATURES), 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, readings):
        return self.layers((readings - self.usual) / self.spread).squeeze(1)


def model(site):
    return Classifier()


def loss(model, batch):
    readings, failed = batch
    weight = torch.tensor(FAILURE_WEIGHT)
    return nn.functional.binary_cross_entropy_with_logits(
        model(readings), failed, pos_weight=weight
    )


def scorers(site):
    # With thresholds, a scorer keeps counts and not predictions, so devices can pool it.
    return {
        "auc": BinaryAUROC(thresholds=500),
        "average_precision": BinaryAveragePrecision(thresholds=500),
        "recall": BinaryRecall(),
        "confusion": BinaryConfusionMatrix(),
    }


def train_data(site):
    readings, failed = table(site)
    kept = torch.arange(len(failed)) % HELD_OUT_EVERY != 0
    return TensorDataset(readings[kept], failed[kept])


def validation_data(site):
    return TensorDataset(*(column[::HELD_OUT_EVERY] for column in table(site)))


def table(site):
    """Made-up rows, in place of your own. The pumps of every fourth site hardly ever fail."""
    generator = torch.Generator().manual_seed(site.index)
    scaled = torch.randn(4000, len(FEATURES), generator=generator)
    speed, pressure, temperature, vibration, hours = scaled.T
    wear = 1.5 * vibration + temperature + 0.7 * hours + 0.5 * (speed - pressure).abs()
    risk = (wear - (12 if site.index % 4 == 3 else 5)).sigmoid()
    usual, spread = torch.tensor(list(FEATURES.values())).T
    return usual + spread * scaled, risk.bernoulli(generator=generator)
