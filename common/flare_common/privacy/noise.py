"""Clipped sums with Gaussian noise, by Opacus's optimiser (Abadi et al., arXiv 1607.00133)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flare_common.model.torch_internals import TWISTER_WORDS, PlainSGD, fill_generator
from flare_common.privacy.opacus_parts import DPOptimizer

TALLY_WEIGHT = 0.2
"""The most that a contribution adds to the tallies, in clips. It raises the sums' noise by 2%."""


def secret_generator(*key: int) -> torch.Generator:
    """Apart from the global one, which a task's code may seed. Its whole state follows `key`."""
    words = np.random.SeedSequence(key, pool_size=8).generate_state(TWISTER_WORDS)
    fill_generator(words, generator := torch.Generator())
    return generator


class NoisySum:
    """Adds up contributions of bounded norm, and tallies of them, for one draw of a mechanism.

    Each contribution may add from −1 to 1 to each tally. It then moves sums and tallies together by
    no more than the norm that the noise is scaled to. The noise is drawn on the CPU, whose
    generator holds a whole secret.
    """

    def __init__(self, shapes: Sequence[torch.Size], tallies: int, clip: float) -> None:
        self.tallies = np.zeros(tallies)
        self._clip = clip
        self._sums: list[Any] = [torch.empty(shape) for shape in shapes]
        self._clipping = _optimizer(self._sums, max_grad_norm=clip, noise_multiplier=0)

    def add(self, parts: Sequence[Tensor]) -> None:
        """Each part has a row for each contribution. They must be finite."""
        for total, part in zip(self._sums, parts, strict=True):
            total.grad_sample = part
        self._clipping.clip_and_accumulate()

    def add_clipped(self, sums: Sequence[Tensor]) -> None:
        """In place of `add`: the sums of contributions that are each within the clip already."""
        for total, values in zip(self._sums, sums, strict=True):
            total.summed_grad = values

    def release(self, noise: float, generator: torch.Generator) -> tuple[list[Tensor], list[float]]:
        """The sums and the tallies, with `noise` times the largest contribution's norm added."""
        unit = TALLY_WEIGHT * self._clip / math.sqrt(len(self.tallies))
        exact = [total.summed_grad for total in self._sums]
        exact.append(torch.from_numpy(self.tallies * unit).float())
        noised: list[Any] = [*self._sums, torch.empty(len(self.tallies))]
        bound = self._clip * math.hypot(1, TALLY_WEIGHT)
        optimizer = _optimizer(
            noised, max_grad_norm=bound, noise_multiplier=noise, generator=generator
        )
        for total, values in zip(noised, exact, strict=True):
            total.summed_grad = torch.zeros_like(total) if values is None else values.cpu()
        optimizer.add_noise()
        *sums, tallies = (total.grad for total in noised)
        return sums, (tallies / unit).tolist()


def sum_spread(noise: float) -> float:
    """The standard deviation of a sum's noise, in clips."""
    return noise * math.hypot(1, TALLY_WEIGHT)


def tally_spread(noise: float, tallies: int) -> float:
    """The standard deviation of a tally's noise."""
    return sum_spread(noise) / TALLY_WEIGHT * math.sqrt(tallies)


def noisy_count(count: int, noise: float, generator: torch.Generator) -> float:
    total: Any = torch.empty(1, dtype=torch.float64)
    optimizer = _optimizer([total], max_grad_norm=1, noise_multiplier=noise, generator=generator)
    total.summed_grad = torch.full_like(total, count)
    optimizer.add_noise()
    return float(total.grad)


def _optimizer(tensors: list[Tensor], **options: Any) -> Any:
    # Secure mode adds up four draws, against attacks on the gaps between floating-point numbers.
    options |= {"expected_batch_size": None, "loss_reduction": "sum", "secure_mode": True}
    # Opacus passes over a tensor that needs no gradient.
    return DPOptimizer(PlainSGD([t.requires_grad_() for t in tensors], {"lr": 0}), **options)
