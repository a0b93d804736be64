"""The clip, and how far an SGD step goes. A rate for exact gradients is no guide under noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from flare_client.training.optimizers import groups_of
from flare_common.model.torch_internals import PlainSGD

QUIET, LEAST_CLIP = 0.03, 0.25
"""With this much noise the clip is the usual norm. With more it shrinks, down to this share."""
NOISE_POWER = 1.5
"""At 1, a run's noise would always move each weight by one reach. Quiet runs gain from more."""
AGREED_REACH = 0.3
"""The stride, in reaches, where the examples' clipped gradients all agree."""
LONGEST_REACH = 300.0
WARM_UP, WARM_UP_SHARE = 20, 0.1
"""Strides grow over so many steps, or this share of the run's, while the estimates settle."""


def clip_for(scale: float, run_noise: float) -> float:
    """A lower clip gives more signal for the noise, but distorts the loss."""
    return scale * min(max(QUIET / run_noise, LEAST_CLIP), 1)


def agreement(sums: Sequence[Tensor], clip: float, batch: float, noise: float) -> float:
    """The squared norm of the mean clipped gradient, in clips, as far as it shows over noise."""
    size = sum(map(torch.numel, sums))
    squares = sum((float(values.norm()) / clip) ** 2 for values in sums)
    return max(0.0, squares - noise**2 * (size + math.sqrt(2 * size))) / batch**2


def stride_for(reach: float, run_noise: float, agreement: float) -> float:
    """How far a mean gradient of one clip moves the weights.

    It is bounded by the noise, of which `run_noise` is what the run would add to each weight at a
    stride of 1, and by Polyak's step, which to first order would take the loss to zero.
    """
    return reach / math.hypot(run_noise**NOISE_POWER, agreement / AGREED_REACH, 1 / LONGEST_REACH)


def warmth(step: int, all_steps: int) -> float:
    return min(1.0, step / min(WARM_UP, WARM_UP_SHARE * all_steps))


def plain_rate(optimizers: list[Optimizer], steps: int) -> float | None:
    """How far a round's mean step goes for a gradient of norm 1, if the optimisers are SGD.

    Others, such as Adam, divide by the gradient's size, and so shorten noisy steps themselves.
    """
    if not all(isinstance(optimizer, torch.optim.SGD | PlainSGD) for optimizer in optimizers):
        return None
    group = max(groups_of(optimizers), key=lambda group: group["lr"])
    momentum = group.get("momentum", 0)
    carried = sum((steps - age) * momentum**age for age in range(steps)) / steps
    return float(group["lr"] * carried) or None
