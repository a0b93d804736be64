"""All that we use of torch which it does not promise. A test says when any of it moves."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree

Norm = nn.modules.batchnorm._NormBase
SECOND_MOMENTS = {"exp_avg_sq", "square_avg", "sum"}  # Of Adam's family, RMSprop and Adagrad.
EXTRA_STATE = "_extra_state"
COMPILED = "_orig_mod."
TWISTER_WORDS = 624
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map


def is_persistent(owner: nn.Module, name: str) -> bool:
    return name not in owner._non_persistent_buffers_set


def adam_state(p: Tensor, group: dict[str, Any], step: Tensor, squares: Tensor) -> dict[str, Any]:
    return {
        "step": step.view(()).to(p.device if group["fused"] or group["capturable"] else "cpu"),
        "exp_avg": torch.zeros_like(p),
        "exp_avg_sq": squares.view(p.shape).to(p),
    }


def fill_generator(
    words: NDArray[np.unsignedinteger], generator: torch.Generator = torch.default_generator
) -> None:
    """Set every word of the processor's Mersenne Twister, of whose seed torch uses 32 bits."""
    state = torch.Generator().get_state()
    state.numpy()[24 : 24 + 8 * TWISTER_WORDS].view(np.uint64)[:] = words
    generator.set_state(state)


def unscale_gradients(optimizer: Optimizer) -> bool:
    """Do now what `GradScaler` has left to a fused step. False if that step will be skipped."""
    if getattr(optimizer, "found_inf", False):
        return False
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        vars(optimizer)["grad_scale"] = None
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if parameter.grad is not None:
                parameter.grad.div_(scale.to(parameter.device))
    return True


def without_compile_wrappers(module: nn.Module) -> nn.Module:
    """The same model, still compiled, but with no `_orig_mod` in its tensors' names."""
    if "torch._dynamo" not in sys.modules:
        return module
    if isinstance(module, torch._dynamo.OptimizedModule):
        wrapper, module = module, module._orig_mod
        module.forward = wrapper.dynamo_ctx(module.forward)
    for name, child in [*module._modules.items()]:
        if child is not None and (plain := without_compile_wrappers(child)) is not child:
            module._modules[name] = plain
    return module


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled code as plain Python. Only a task that has imported the compiler has any."""
    compiles = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiles else nullcontext()


class PlainSGD(Optimizer):
    """`torch.optim.SGD` with a rate and nothing else, to the same bits.

    The methods replaced here import torch's compiler, which would take a third of a device's
    start-up.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-group["lr"])
