"""Any task whose data slices into inputs and targets, with some devices gone wrong."""

from dataclasses import replace

import torch
from torch.utils.data import TensorDataset

NOISE = 0.1
"""Added to every weight at every step, as a share of its tensor's spread."""


def _permuted(targets, classes, generator):
    if targets.is_floating_point():
        return 2 * targets.mean() - targets
    return torch.randperm(classes, generator=generator)[targets]


def _shifted(targets, classes, generator):
    return targets + 2 * targets.std() if targets.is_floating_point() else (targets + 1) % classes


def _random(targets, classes, generator):
    if targets.is_floating_point():
        return targets[torch.randperm(len(targets), generator=generator)]
    return torch.randint(classes, targets.shape, generator=generator)


LABELS = {"permuted": _permuted, "shifted": _shifted, "random": _random}
INPUTS = {"times 10": 10, "times 255": 255, "over 255": 1 / 255}


def with_fault(task, fault, faulty, classes=10):
    """`fault` is a key of LABELS or INPUTS, or "noise". `faulty` holds the devices' indices."""

    def train_data(site):
        inputs, targets = task.train_data(site)[:]
        if site.index in faulty and fault in LABELS:
            targets = LABELS[fault](targets, classes, torch.Generator().manual_seed(site.index))
        if site.index in faulty and fault in INPUTS:
            inputs = inputs * INPUTS[fault]
        return TensorDataset(inputs, targets)

    def optimizer(model, site):
        made = task.optimizer(model, site)
        step = made.step

        def noisy_step():
            step()
            for parameter in model.parameters():
                parameter.data += (
                    NOISE * parameter.data.std(correction=0) * torch.randn_like(parameter)
                )

        if site.index in faulty and fault == "noise":
            made.step = noisy_step
        return made

    return replace(task, train_data=train_data, optimizer=optimizer)
