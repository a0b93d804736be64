"""What a task's optimisers take from one round into the next: their state and their schedule."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from flare_common.errors import UnfitError
from flare_common.learning.stepping import innermost
from flare_common.model.torch_internals import PlainSGD


class Schedule:
    """The task's schedulers, one step a round.

    They stand on optimisers of their own that never train, so that a round costs one step of each.
    """

    def __init__(self, optimizers: list[Optimizer], make: Callable[[Optimizer], Any]) -> None:
        self.round = 1
        self._optimizers = optimizers
        self._schedulers: list[LRScheduler] = [s for s in map(make, optimizers) if s is not None]
        for scheduler in self._schedulers:
            if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step"):
                raise UnfitError(
                    f"scheduler() returned a {type(scheduler).__name__}. "
                    "Return a scheduler whose step() needs no metric, such as CosineAnnealingLR."
                )
        for optimizer in optimizers:
            optimizer.state.clear()

    def apply(self, round: int, optimizers: list[Optimizer]) -> None:
        """Give `optimizers` the rates and momenta of `round`, which is none before the last."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`optimizer.step\\(\\)`")
            while self.round < round:
                self.round += 1
                for scheduler in self._schedulers:
                    scheduler.step()
        for ours, theirs in zip(groups_of(self._optimizers), groups_of(optimizers), strict=True):
            theirs |= {key: value for key, value in ours.items() if key != "params"}


def groups_of(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


class CarriedState:
    """Each round builds its optimisers anew. This hands them the state that the last ones left."""

    def __init__(self, saved: dict[int, Any] | None = None) -> None:
        self.saved = saved or {}
        """By the optimiser's place: its state dict, with only the options that its steps change."""
        self._given: dict[int, list[dict[str, Any]]] = {}

    def give(self, optimizers: list[Optimizer]) -> None:
        self._given = {}
        for at, optimizer in enumerate(optimizers):
            if _starts_afresh(innermost(optimizer)):
                continue
            self._given[at] = fresh = optimizer.state_dict()["param_groups"]
            saved = self.saved.get(at)
            if saved and [g["params"] for g in fresh] == [g["params"] for g in saved["groups"]]:
                groups = [own | kept for own, kept in zip(fresh, saved["groups"], strict=True)]
                # A copy, since a round that is cut short must leave no trace.
                optimizer.load_state_dict(deepcopy(saved["state"] | {"param_groups": groups}))

    def take(self, optimizers: list[Optimizer]) -> None:
        for at, given in self._given.items():
            state = optimizers[at].state_dict()
            groups = [
                {k: v for k, v in now.items() if k == "params" or _changed(k, v, was)}
                for now, was in zip(state.pop("param_groups"), given, strict=True)
            ]
            self.saved[at] = {"state": state, "groups": groups}


def _changed(key: str, value: object, was: dict[str, Any]) -> bool:
    return key != "lr" and (isinstance(value, torch.Tensor) or value != was.get(key))


def _starts_afresh(optimizer: Optimizer) -> bool:
    """As in the paper and in FedAvg. Both find their feet in a step, and `flare` warms Adam."""
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return not any(group["amsgrad"] for group in optimizer.param_groups)
    return type(optimizer) in (torch.optim.SGD, PlainSGD)
