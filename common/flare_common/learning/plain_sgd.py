"""The default optimiser."""

from typing import Any

import torch
from torch.optim import Optimizer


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
