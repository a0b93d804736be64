"""How `flare` guides local training. See docs/reference/algorithms.md."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from flare_common.algorithms.base import Guide, LocalRound, Notes, stored_values
from flare_common.algorithms.flare.parameters import Parameters
from flare_common.codec.payload import Noted
from flare_common.model.torch_internals import SECOND_MOMENTS, PlainSGD, adam_state

RUNS, RUN = 4093, 128
FIRST_LOSS = "peak_loss"
"""Its name in a device's saved state."""


def first_loss(local: LocalRound, loss: float) -> Tensor:
    """The device's, which is `loss` if it has had none before."""
    return local.memory.setdefault(FIRST_LOSS, torch.tensor([loss], dtype=torch.float64))


class FlareGuide(Guide):
    """A guide that knows the algorithm's parameters, and the round's optimisers."""

    def __init__(self, p: Parameters, local: LocalRound) -> None:
        super().__init__(local)
        self.p = p
        self.optimizers: dict[Optimizer, Mapping[Tensor, int]] = {}

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        self.optimizers[optimizer] = tensors

    def states(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """What the optimisers hold for each tensor, with its place in the layout."""
        for optimizer, tensors in self.optimizers.items():
            yield from ((tensors[p], held) for p, held in optimizer.state.items() if p in tensors)


class Pull(FlareGuide):
    """After the first step, moves w a share of the way to `g + a`.

    Training then corrects the residual where it has gone stale. The move itself is taken out of
    the round's change. It acts beside the optimiser, so the loss's scale does not matter.
    """

    lent, steps = 0.0, 0

    def after_step(self, step: int) -> None:
        local, self.steps = self.local, step + 1
        if step == 0 and local.settings.pull_steps:
            self.lent = self.p.pull * self.p.device_decay ** (local.rounds_since - 1)
            local.w.add_(local.a, alpha=self.lent)

    def finish(self) -> Notes:
        return {"lent": self.lent, "steps": self.steps}


class StepLimit(FlareGuide):
    """Shortens SGD's gradient until `rate · ‖∇‖²` is at most a share of the loss.

    That is the fall in loss that the step sets out to make, so the limit has no unit. The loss
    counts as no less than the device's first. An adaptive optimiser bounds its own steps.
    """

    loss = 0.0

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        if isinstance(optimizer, torch.optim.SGD | PlainSGD):
            super().attach(optimizer, tensors)

    def see_loss(self, loss: float) -> None:
        first = first_loss(self.local, loss)
        if loss < 0:  # Then zero is not its floor, and its size says nothing of a step.
            first.fill_(math.inf)
        self.loss = max(loss, float(first))

    def before_step(self, step: int) -> None:
        stepped = [
            (parameter.grad, float(group["lr"]))
            for optimizer, tensors in self.optimizers.items()
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter in tensors and parameter.grad is not None
        ]
        if not (stepped and self.loss):
            return
        fall = float(sum(rate * _squared_norm(gradient) for gradient, rate in stepped))
        # If it is not finite, the weights are about to show it.
        if (allowed := self.p.steepest_fall * self.loss) < fall < math.inf:
            for gradient, _ in stepped:
                gradient.mul_(math.sqrt(allowed / fall))


def _squared_norm(gradient: Tensor) -> Tensor:
    """A long gradient's is estimated from evenly spaced runs, to spare a pass over memory."""
    values = stored_values(gradient).reshape(-1)
    if (spacing := len(values) // RUNS) < 2 * RUN:
        return values.dot(values)
    sample = values.unfold(0, RUN, spacing).reshape(-1)
    return sample.dot(sample) * (len(values) / len(sample))


class WarmAdam(FlareGuide):
    """Keeps Adam's second moment from round to round, and starts its first moment afresh.

    A new Adam moves every weight by about the rate, which leaves no largest entries to send.
    """

    betas: tuple[tuple[dict[str, Any], tuple[float, float]], ...] = ()

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            return
        super().attach(optimizer, tensors)
        memory = self.local.memory
        for group in optimizer.param_groups:
            if group["amsgrad"]:  # A task's learner carries all of its state.
                continue
            self.betas += ((group, group["betas"]),)
            for p in group["params"]:
                name = f"adam.{tensors.get(p)}"
                if name in memory and not optimizer.state.get(p):
                    optimizer.state[p] = adam_state(p, group, memory[f"{name}.step"], memory[name])

    def before_step(self, step: int) -> None:
        # With the old step count Adam no longer corrects the first moment's bias. This β does.
        for group, (first, second) in self.betas:
            group["betas"] = (1 - (1 - first) / (1 - first ** (step + 1)), second)

    def after_step(self, step: int) -> None:
        for group, betas in self.betas:
            group["betas"] = betas

    def finish(self) -> Notes:
        for at, state in self.states():
            if state:
                self.local.memory[f"adam.{at}"] = state["exp_avg_sq"].reshape(-1)
                self.local.memory[f"adam.{at}.step"] = state["step"].view(1)
        return {}


class NoteSquares(FlareGuide):
    """Notes an adaptive optimiser's mean square gradients, flat, by place in the layout."""

    tells_of_gradients = True

    def finish(self) -> Notes:
        squares = {
            at: state[name].reshape(-1)
            for at, state in self.states()
            for name in SECOND_MOMENTS & state.keys()
            if state[name].shape == self.local.parameters[at].shape
        }
        return {"squares": squares}


class Slope(FlareGuide):
    """Measures whether the last delta fell short or went too far, for the server's stretch.

    Over the coordinates that it moved, this is the gradient's sum against the move over the sum of
    the gradient's magnitudes. That is blind to how far it moved, so this also notes the rise in
    loss, to first order, from the share of the delta that was stretch.
    """

    tells_of_gradients = True
    fall = total = rise = 0.0

    def before_step(self, step: int) -> None:
        local, moved = self.local, self.local.last_delta
        if step or not moved or moved.indices is None:
            return
        cuts = np.searchsorted(moved.indices, local.layout.ends).tolist()
        where, moves = torch.from_numpy(moved.indices), torch.from_numpy(moved.values).double()
        gradients = torch.zeros_like(moves)
        for at, (start, stop) in enumerate(pairwise([0, *cuts])):
            if start < stop and (gradient := local.parameters[at].grad) is not None:
                inside = (where[start:stop] - local.layout.spans[at].start).to(gradient.device)
                gradients[start:stop] = gradient.to_dense().take(inside).cpu()
        self.fall -= float(gradients @ moves.sign())
        self.total += float(gradients.abs().sum())
        if isinstance(moved, Noted):
            self.rise += float(gradients @ moves) * moved.note

    def finish(self) -> Notes:
        if not 0 < self.total < math.inf:
            return {}
        return {"slope": self.fall / self.total, "rise": self.rise}
