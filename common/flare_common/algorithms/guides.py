"""What the paper and its baselines add to plain local training."""

import numpy as np
import torch
from torch import Tensor

from flare_common.algorithms.base import Guide, LocalRound, stored_values
from flare_common.model.selection import chunks


def exact_median(values: Tensor) -> float:
    """The median magnitude, or the lower of the middle two."""
    magnitudes = values.abs()
    if not values.is_cpu:
        return float(magnitudes.median())
    middle = (len(values) - 1) // 2
    ordered: np.ndarray = magnitudes.numpy()
    ordered.partition(middle)  # Several times faster than torch's median.
    return float(ordered[middle])


class PaperPull(Guide):
    """Adds `τ_k · Σ_j m_j · |w_j − (g_j + a_j)|` to the loss of the first p steps.

    `τ_k = τ / c^k`, and `m_j` is 1 where `|a_j|` exceeds the median of `|a|` in its tensor
    (Greidi and Cohen, arXiv 2312.13795).
    """

    def __init__(self, local: LocalRound) -> None:
        super().__init__(local)
        self.tau = local.settings.tau * local.settings.tau_decay**-local.k
        self.medians: dict[int, float] = {}

    def before_step(self, step: int) -> None:
        local = self.local
        if step >= local.settings.pull_steps or not self.tau:
            return
        for tensor, span in enumerate(local.layout.spans):
            w, g, a = local.w[span], local.g[span], local.a[span]
            if len(a) and tensor not in self.medians:
                self.medians[tensor] = exact_median(a)
            gradient = local.flat_gradient(tensor)
            for chunk in chunks(a):
                mask = a[chunk].abs().gt_(self.medians[tensor])
                side = (w[chunk] - (g[chunk] + a[chunk])).sign_()
                gradient[chunk].addcmul_(side, mask, value=self.tau)


class Proximal(Guide):
    """Adds `μ/2 · ‖w − g‖²` to the loss (Li et al., FedProx, arXiv 1812.06127)."""

    def before_step(self, step: int) -> None:
        local = self.local
        for tensor, span in enumerate(local.layout.spans):
            local.flat_gradient(tensor).add_(local.w[span] - local.g[span], alpha=local.settings.mu)


class Clip(Guide):
    """Scales the gradient down to the norm of the `clip` setting."""

    def before_step(self, step: int) -> None:
        if self.local.settings.clip is not None:
            parameters = self.local.parameters
            # torch 2.9 cannot take the norm of a sparse gradient.
            values = [stored_values(p.grad) for p in parameters if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(values)
            torch.nn.utils.clip_grads_with_norm_(parameters, self.local.settings.clip, norm)
