"""The same clipped sums as `vmap` gives for these cases, in a fraction of the time."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from flare_client.privacy.example_gradients import ExampleGradients, Gradients
from flare_common.privacy.noise import NoisySum


@torch.no_grad()
def _gradients(self, data, rows, batch_size):
    (inputs, labels), parameters = data[torch.tensor(rows, dtype=int)], [*self.parameters.values()]
    seen = [inputs]
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        seen.append((outputs := torch.addmm(bias, seen[-1], weight.T)).relu())
    errors = [outputs.softmax(1).scatter_add(1, labels[:, None], -torch.ones_like(outputs))]
    if len(parameters) > 2:
        errors.insert(0, errors[0] @ parameters[2] * (seen[1] > 0))
    layers = [*zip(seen, errors, strict=False)]
    norms = sum((x.norm(dim=1) ** 2 + 1) * error.norm(dim=1) ** 2 for x, error in layers).sqrt()
    losses = torch.nn.functional.cross_entropy(outputs, labels, reduction="none")
    yield Gradients((layers, norms), norms, losses, 0)


def _add(self, parts):
    layers, norms = parts
    factors = (self._clip / norms).clamp(max=1)[:, None]
    clipped = [(x, error * factors) for x, error in layers]
    self.add_clipped([part for x, error in clipped for part in (error.T @ x, error.sum(0))])


@contextmanager
def closed_form():
    with patch.object(ExampleGradients, "of", _gradients), patch.object(NoisySum, "add", _add):
        yield
