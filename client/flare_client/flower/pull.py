"""An algorithm's guides, applied inside a training loop that is someone else's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flare_common.algorithms.base import Guide
from flare_common.errors import FlareError
from flare_common.learning.stepping import fingerprint, innermost, may_add_noise
from flare_common.model.torch_internals import unscale_gradients
from flare_common.model.weights import Weights

_current: ContextVar["Guiding | None"] = ContextVar("guiding", default=None)


def pull(model: nn.Module, optimizer: Optimizer) -> None:
    """Add the run's pull and clip to every later `optimizer.step()` of this round.

    Call it before the first step. It does nothing when called again, or outside a FLARE round.
    """
    if guiding := _current.get():
        guiding.attach(model, optimizer)


@contextmanager
def guided(weights: Weights, guides: Sequence[Guide]) -> Iterator["Guiding"]:
    """Offer `guides` to whoever calls `pull` inside."""
    with ExitStack() as hooks:
        guiding = Guiding(weights, guides, hooks)
        hooks.callback(_current.reset, _current.set(guiding))
        yield guiding


class Guiding:
    """Guides work on the flat weights, so each step's values are copied there and back."""

    def __init__(self, weights: Weights, guides: Sequence[Guide], hooks: ExitStack) -> None:
        self.reached: set[int] = set()
        """The places in the layout of the tensors that `pull` has found in the app's model."""
        self.shadowed: set[str] = set()
        """The names that it has found to be tied to a later one."""
        self.private = False
        """An optimiser was Opacus's."""
        self._left: dict[str, Tensor] = {}
        self._may_add_noise = False
        self._weights = weights
        self._guides = guides
        self._hooks = hooks
        self._attached: WeakSet[Optimizer] = WeakSet()

    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
            raise FlareError("Call it as pull(model, optimizer).")
        self.private |= optimizer is not innermost(optimizer)
        if (optimizer := innermost(optimizer)) in self._attached:
            return
        self._may_add_noise |= may_add_noise(optimizer)
        pairs, step, skipped = self._pairs(model, optimizer), 0, False
        places = {held: at for at, held in enumerate(self._weights.parameters)}
        for guide in self._guides:
            guide.attach(optimizer, {own: places[held] for own, held in pairs})

        @torch.no_grad()
        def before(*_: object) -> None:
            nonlocal skipped
            if skipped := not unscale_gradients(optimizer):
                return
            with self._mirrored(pairs):
                for own, held in pairs:
                    if own.grad is not None:
                        held.grad = own.grad.to(held.device, held.dtype)
                for guide in self._guides:
                    guide.before_step(step)
                for own, held in pairs:
                    if held.grad is not None:
                        own.grad = held.grad.to(own.device, own.dtype)

        @torch.no_grad()
        def after(*_: object) -> None:
            nonlocal step
            if skipped:
                return
            with self._mirrored(pairs):
                for guide in self._guides:
                    guide.after_step(step)
            step += 1
            trained = self._weights.layout.trained
            self._left |= {trained[places[held]].name: fingerprint(own) for own, held in pairs}

        self._hooks.enter_context(optimizer.register_step_pre_hook(before))
        self._hooks.enter_context(optimizer.register_step_post_hook(after))
        self._attached.add(optimizer)
        self.reached |= {places[held] for _, held in pairs}

    def noised(self, returned: Mapping[str, Tensor]) -> bool:
        """Whether anything, such as a privacy mod, may have come between gradients and reply."""
        return self._may_add_noise or not all(
            fingerprint(returned[name]).equal(left.to(returned[name].dtype))
            for name, left in self._left.items()
        )

    @contextmanager
    def _mirrored(self, pairs: list[tuple[nn.Parameter, nn.Parameter]]) -> Iterator[None]:
        with self._weights.precise():
            for own, held in pairs:
                held.copy_(own)
            yield
            for own, held in pairs:
                own.data.copy_(held)  # Through .data, so that a retained graph stays usable.

    def _pairs(
        self, model: nn.Module, optimizer: Optimizer
    ) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each parameter that the optimiser steps, with its place in the flat weights."""
        names = [spec.name for spec in self._weights.layout.trained]
        held = dict(zip(names, self._weights.parameters, strict=True))
        # Of a tied parameter's names the last wins, as it does in load_state_dict.
        found = {
            name: own
            for name, own in model.named_parameters(remove_duplicate=False)
            if name in held and own.shape == held[name].shape
        }
        last = {own: name for name, own in found.items()}
        self.shadowed |= found.keys() - last.values()
        shared = {own: held[name] for own, name in last.items()}
        if not shared:
            raise FlareError(
                f"The model given to pull() has no parameter named like the arrays, such as "
                f"'{names[0]}'. Pass the module whose state_dict() the server sends."
            )
        stepped = (own for group in optimizer.param_groups for own in group["params"])
        return [(own, shared[own]) for own in stepped if own in shared and own.requires_grad]
