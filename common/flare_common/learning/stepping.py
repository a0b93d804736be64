"""A task's optimisers, and one step of training with an algorithm's guides around it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flare_common.algorithms.base import Guide
from flare_common.errors import UnfitError
from flare_common.learning.losses import total_loss
from flare_common.model.torch_internals import PlainSGD, unscale_gradients
from flare_common.model.weights import Weights
from flare_common.site import Site
from flare_common.task import Task

SCHEDULE_APART = "Make it in a function of its own: def scheduler(optimizer, site)."
SAMPLED = 64


def build_optimizers(task: Task, weights: Weights, site: Site) -> list[Optimizer]:
    with weights.precise():
        made = task.optimizer(weights.model, site)
    optimizers: list[Any] = [*made] if isinstance(made, list | tuple) else [made]
    for optimizer in optimizers or [None]:
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            remedy = SCHEDULE_APART if hasattr(optimizer, "optimizer") else "Return only those."
            raise UnfitError(f"optimizer() returned a {kind}, which is no optimiser. {remedy}")
        if any("initial_lr" in group for group in optimizer.param_groups):
            raise UnfitError(f"optimizer() attaches a scheduler, never stepped. {SCHEDULE_APART}")
        if not task.train_step and _needs_a_closure(type(optimizer).step):
            raise UnfitError(
                f"{type(optimizer).__name__} needs a closure. "
                "Give it one in train_step(model, batch, optimizers)."
            )
    return optimizers


@cache
def _needs_a_closure(step: Callable[..., object]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def innermost(optimizer: Optimizer) -> Optimizer:
    """Opacus's optimiser hands this one the gradients once they are clipped and noised."""
    return getattr(optimizer, "original_optimizer", optimizer)


def may_add_noise(optimizer: Optimizer) -> bool:
    """Only torch's own steps are known to use the gradients as they are."""
    step = type(innermost(optimizer)).step
    return step is not PlainSGD.step and not step.__module__.startswith("torch.optim.")


def fingerprint(tensor: Tensor) -> Tensor:
    """A few of its values, to tell cheaply whether noise has been added since."""
    return tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLED | 1].to("cpu", copy=True)


class Stepper:
    """Takes a round's steps, by the task's `train_step` or else by its loss."""

    def __init__(
        self, task: Task, weights: Weights, optimizers: list[Optimizer], guides: Sequence[Guide]
    ) -> None:
        self.learnt = False
        """Some step had a gradient."""
        self.noised = any(map(may_add_noise, optimizers))
        """Noise may lie between the gradients that guides saw and the weights."""
        self._task, self._weights, self._optimizers = task, weights, optimizers
        self._guides = guides
        self._steps = 0
        places: dict[Tensor, int] = {p: at for at, p in enumerate(weights.parameters)}
        with weights.precise(), torch.no_grad():
            for guide in guides:
                for optimizer in optimizers:
                    guide.attach(innermost(optimizer), places)

    def step(self, batch: Any) -> float:
        """Returns the batch's loss."""
        task, model, optimizers = self._task, self._weights.model, self._optimizers
        if task.train_step:
            with self._guiding_each_optimizer():
                return total_loss(task.train_step(model, batch, [*optimizers])).item()
        loss = task.loss_of(model, batch)
        value = loss.item()  # The loss may be a view of a weight.
        if loss.requires_grad:
            loss.backward()
            self.learnt = True
        if all(optimizer is innermost(optimizer) for optimizer in optimizers):
            for guide in () if self.noised else self._guides:
                guide.see_loss(value)
            self.step_on_gradients()
        else:
            with self._guiding_each_optimizer():
                for optimizer in optimizers:
                    optimizer.step()
        return value

    def step_on_gradients(self) -> None:
        """Take a step with the gradients that the parameters hold."""
        with self._weights.precise(), torch.no_grad():
            self._before()
            for optimizer in self._optimizers:
                optimizer.step()
            self._after(self._optimizers)

    def _before(self) -> None:
        for guide in self._guides:
            guide.before_step(self._steps)

    def _after(self, stepped: Sequence[Optimizer]) -> None:
        for optimizer in stepped:
            optimizer.zero_grad()
        for parameter in self._weights.parameters if stepped == self._optimizers else ():
            parameter.grad = None
        for guide in self._guides:
            guide.after_step(self._steps)
        self._steps += 1

    @contextmanager
    def _guiding_each_optimizer(self) -> Iterator[None]:
        """Guides see each optimiser's gradients as it steps, and the weights once at the end."""
        weights, left = self._weights, dict[Optimizer, Tensor]()

        def before(optimizer: Optimizer, *_: object) -> None:
            self.learnt = True
            stepping.close()  # A subclass's step calls its parent's.
            stepping.enter_context(_alone(optimizer, weights))
            with torch.no_grad():
                if unscale_gradients(optimizer):
                    stepping.callback(note, optimizer)
                    self._before()

        def note(optimizer: Optimizer) -> None:
            left[optimizer] = self._left = fingerprint(weights.flat)

        with ExitStack() as hooks, ExitStack() as stepping:
            for optimizer in map(innermost, self._optimizers):
                hooks.enter_context(optimizer.register_step_pre_hook(before))
                hooks.enter_context(optimizer.register_step_post_hook(lambda *_: stepping.close()))
            yield
        if left:
            self.noised |= not self._left.equal(fingerprint(weights.flat))
            stepped = [optimizer for optimizer in self._optimizers if innermost(optimizer) in left]
            with torch.no_grad():
                self._after(stepped)
                weights.load_flat()


@contextmanager
def _alone(optimizer: Optimizer, weights: Weights) -> Iterator[None]:
    """Set aside the gradients that are other optimisers'."""
    own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    others = {p: p.grad for p in weights.parameters if p not in own}
    for parameter in others:
        parameter.grad = None
    with weights.precise():
        yield
    for parameter, gradient in others.items():
        parameter.grad = gradient
