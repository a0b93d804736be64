"""How `flare` guides local training. See docs/reference/algorithms.md."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from flare_common.algorithms.base import Guide, LocalRound, stored_values
from flare_common.algorithms.flare.scales import weight_scale

DECAY = 0.995
PULL = 0.2
LONGEST_STEP = 0.2
SECOND_MOMENTS = {"exp_avg_sq", "square_avg", "sum"}
"""Their names in the state of torch's Adam family, of RMSprop and of Adagrad."""


class Pull(Guide):
    """After the first step, moves w a share of the way to `g + a`.

    Training then corrects the residual where it has gone stale. The move itself is taken out of
    the round's change. It acts beside the optimiser, so the loss's scale does not matter.
    """

    def after_step(self, step: int) -> None:
        local = self.local
        if step == 0 and local.settings.pull_steps:
            local.lent = PULL * DECAY ** (local.rounds_since - 1)
            local.w.add_(local.a, alpha=local.lent)


class StepLimit(Guide):
    """Clips rate times gradient, which is the same for any scale of the loss."""

    def __init__(self, local: LocalRound) -> None:
        super().__init__(local)
        self.groups: dict[int, dict[str, float]] = {}
        self.limit = LONGEST_STEP * weight_scale(local.g)

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        for group in optimizer.param_groups:
            self.groups |= {tensors[p]: group for p in group["params"] if p in tensors}

    def before_step(self, step: int) -> None:
        local = self.local
        gradients = {at: p.grad for at, p in enumerate(local.parameters) if p.grad is not None}
        if not gradients:
            return
        squares = np.zeros(len(local.parameters))
        squares[[*gradients]] = torch.stack([*map(_square_sum, gradients.values())]).tolist()
        rates = {at: float(group.get("lr") or 0) for at, group in self.groups.items()}
        length = math.sqrt(sum(squares[at] * rate**2 for at, rate in rates.items()))
        if self.limit < length < math.inf:  # If it is not finite, the weights are about to show it.
            for gradient in gradients.values():
                gradient.mul_(self.limit / length)


def _square_sum(gradient: Tensor) -> Tensor:
    flat = stored_values(gradient).reshape(-1)
    return flat.dot(flat)


class WarmAdam(Guide):
    """Keeps Adam's second moment from round to round, and starts its first moment afresh.

    A new Adam moves every weight by about the rate, which leaves no largest entries to send.
    """

    def __init__(self, local: LocalRound) -> None:
        super().__init__(local)
        self.adams: list[tuple[Optimizer, Mapping[Tensor, int], list[float]]] = []

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            return
        memory = self.local.memory
        self.adams.append((optimizer, tensors, [g["betas"][0] for g in optimizer.param_groups]))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                name = f"adam.{tensors.get(parameter)}"
                if name not in memory or optimizer.state.get(parameter) or group["amsgrad"]:
                    continue
                step = memory[f"{name}.step"].view(())
                optimizer.state[parameter] = {
                    "step": step.to(parameter.device if group["fused"] else "cpu"),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": memory[name].view(parameter.shape).to(parameter),
                }

    def before_step(self, step: int) -> None:
        # With the old step count Adam no longer corrects the first moment's bias. This β does.
        for optimizer, _, betas in self.adams:
            for group, beta in zip(optimizer.param_groups, betas, strict=True):
                group["betas"] = (1 - (1 - beta) / (1 - beta ** (step + 1)), group["betas"][1])

    def after_step(self, step: int) -> None:
        for optimizer, tensors, betas in self.adams:
            for group, beta in zip(optimizer.param_groups, betas, strict=True):
                group["betas"] = (beta, group["betas"][1])
            for parameter, at in tensors.items():
                if state := optimizer.state.get(parameter):
                    self.local.memory[f"adam.{at}"] = state["exp_avg_sq"].reshape(-1)
                    self.local.memory[f"adam.{at}.step"] = state["step"].view(1)


class NoteSquares(Guide):
    """Hands the compressor the second moments of an adaptive optimiser."""

    def __init__(self, local: LocalRound) -> None:
        super().__init__(local)
        self.optimizers: list[tuple[Optimizer, Mapping[Tensor, int]]] = []

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        self.optimizers.append((optimizer, tensors))

    def after_step(self, step: int) -> None:
        for optimizer, tensors in self.optimizers:
            for parameter, state in optimizer.state.items():
                for name in SECOND_MOMENTS & state.keys():
                    if parameter in tensors and state[name].shape == parameter.shape:
                        self.local.squares[tensors[parameter]] = state[name].reshape(-1)


class Slope(Guide):
    """Measures whether the last delta fell short or went too far, for the server's stride.

    Over the coordinates that it moved, this is the gradient's sum against the move over the sum of
    the gradient's magnitudes.
    """

    def __init__(self, local: LocalRound) -> None:
        super().__init__(local)
        self.fall = self.total = 0.0

    def before_step(self, step: int) -> None:
        local, moved = self.local, self.local.moved
        if step or not moved or moved.indices is None:
            return
        cuts, parts = np.searchsorted(moved.indices, local.layout.ends).tolist(), []
        where, signs = torch.from_numpy(moved.indices), torch.from_numpy(np.sign(moved.values))
        for at, (start, stop) in enumerate(pairwise([0, *cuts])):
            if start < stop and (gradient := local.parameters[at].grad) is not None:
                inside = (where[start:stop] - local.layout.spans[at].start).to(gradient.device)
                parts.append(gradient.to_dense().take(inside).cpu() * signs[start:stop])
        if parts:
            along = torch.cat(parts).double()
            self.fall -= float(along.sum())
            self.total += float(along.abs().sum())
        local.slope = self.fall / self.total if 0 < self.total < math.inf else None
