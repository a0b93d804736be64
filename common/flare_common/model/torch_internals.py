"""All that we use of torch which it does not promise. A test says when any of it moves."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Norm = nn.modules.batchnorm._NormBase
SECOND_MOMENTS = {"exp_avg_sq", "square_avg", "sum"}  # Of Adam's family, RMSprop and Adagrad.
EXTRA_STATE = "_extra_state"


def is_persistent(owner: nn.Module, name: str) -> bool:
    return name not in owner._non_persistent_buffers_set


def adam_state(p: Tensor, group: dict[str, Any], step: Tensor, squares: Tensor) -> dict[str, Any]:
    step, squares = step.view(()).to(p.device if group["fused"] else "cpu"), squares.view(p.shape)
    return {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": squares.to(p)}


class PlainSGD(Optimizer):
    """`torch.optim.SGD` with a rate and nothing else, to the same bits.

    The two methods replaced here import torch's compiler, which would take a third of a device's
    start-up.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-group["lr"])
