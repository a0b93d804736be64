"""The parts that an algorithm is composed of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from flare_common.model.entries import Entries, Values
from flare_common.model.layout import Layout
from flare_common.settings import TrainingSettings

Notes = Mapping[str, Any]
"""What a round's guides have found out, by name, and its `start_loss`, for the compressor."""


@dataclass(frozen=True)
class LocalRound:
    """One device's round k, under the paper's names. The three vectors are flat."""

    k: int
    w: Tensor
    """The local weights, which start at `g`. The compressor may overwrite them."""
    g: Tensor
    """The global weights: the device's replica."""
    a: Tensor
    """The residual."""
    rounds_since: int
    """Rounds since this device last trained: 1 if it misses none."""
    parameters: Sequence[nn.Parameter]
    """The trained tensors. `layout.spans` tells where each lies in the vectors."""
    layout: Layout
    settings: TrainingSettings
    memory: dict[str, Tensor] = field(default_factory=dict)
    """Flat tensors that the device keeps from round to round, and saves with its residual."""
    last_delta: Entries | None = None
    """The delta that led to `g`, if sparse and known. Of a long one, a sample scaled to match."""

    def flat_gradient(self, tensor: int) -> Tensor:
        """A view of one tensor's gradient, to add a regulariser's to."""
        parameter = self.parameters[tensor]
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = gradient.to_dense().contiguous()
        return parameter.grad.view(-1)


def stored_values(gradient: Tensor) -> Tensor:
    """A dense tensor with the same norm as this gradient, which may be sparse."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient


class Guide:
    """Steers one round of local training. Its methods run without autograd."""

    tells_of_gradients = False
    """If so, its notes are dropped wherever they could get round the device's privacy noise."""

    def __init__(self, local: LocalRound) -> None:
        self.local = local

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        """Meet the round's optimiser. `tensors` gives its parameters' places in the layout."""

    def see_loss(self, loss: float) -> None:
        """The loss of the coming step, where a task's `loss` gives it and no noise is to follow."""

    def before_step(self, step: int) -> None:
        """Change the gradients that the optimiser is about to use."""

    def after_step(self, step: int) -> None:
        """Change the weights that the optimiser has left."""

    def finish(self) -> Notes:
        """The round's steps are over."""
        return {}


class Candidates(NamedTuple):
    """What an update is chosen from, with the largest magnitude and the weight of each group."""

    values: Tensor
    maxima: Values
    weights: Values | None = None
    w_is_g: bool = False
    """Finding them has put `w` back to `g`, which spares the next round a copy."""


class Compressor(ABC):
    """Turns a round's local change into an update, and keeps the residual's books."""

    keeps_residual = True

    def __init__(self, layout: Layout, settings: TrainingSettings) -> None:
        self.layout = layout
        self.settings = settings

    @property
    @abstractmethod
    def limit(self) -> int:
        """The longest update that the server accepts, in bytes."""

    @abstractmethod
    def accumulate(self, local: LocalRound, notes: Notes) -> Candidates:
        """Take in the round's change, `w − g`."""

    @abstractmethod
    def sparsify(self, local: LocalRound, candidates: Candidates, notes: Notes) -> bytes:
        """Encode the update, and leave `local.a` as it should be if the update counts."""

    def see_delta(self, a: Tensor, delta: Entries) -> None:  # noqa: B027
        """The global weights have moved by this."""

    def take_back(self, a: Tensor, update: Entries) -> None:  # noqa: B027
        """The last update did not count after all."""

    def catch_up(self, a: Tensor, update: Entries) -> None:  # noqa: B027
        """`a` comes from a save, and this update has counted since."""


@dataclass(frozen=True, slots=True)
class WeightedUpdate:
    """One device's decoded update, and how much it counts."""

    entries: Entries
    weight: float = 1.0
    scale: float = 1.0
    """Below 1 for an update far larger than the others."""


@dataclass(frozen=True)
class ServerRound:
    """What an aggregator knows of round k."""

    k: int
    g: Tensor
    """The global weights before this round's delta. Reading all of them is too slow."""
    fleet: int
    """How many devices have ever had an update counted."""


class Aggregator(ABC):
    """Turns a round's updates into the delta. It must be a pure function of them and its state."""

    def __init__(self, layout: Layout, settings: TrainingSettings) -> None:
        self.layout = layout
        self.settings = settings
        self.state: dict[str, NDArray[np.generic]] = {}
        """Flat arrays that snapshots save, and restore in place."""

    @abstractmethod
    def aggregate(self, updates: Sequence[WeightedUpdate], server: ServerRound) -> bytes:
        """Encode the delta."""


@dataclass(frozen=True)
class Algorithm:
    """How devices train, what they send, and what the server makes of it."""

    compressor: Callable[[Layout, TrainingSettings], Compressor]
    aggregator: Callable[[Layout, TrainingSettings], Aggregator]
    guides: tuple[Callable[[LocalRound], Guide], ...] = ()
    schedule: Callable[[TrainingSettings, float], TrainingSettings] | None = None
    """A round's settings, from the run's and the fleet's training loss over its first."""
    weighs_by_examples: bool = False
    discounts_suspects: bool = False
    """The server may take weight from a device that it finds to work against the fleet."""
    norm_limit: float = 100.0
    """An update is scaled down to this many times the fleet's usual norm."""

    def settings_at(self, settings: TrainingSettings, loss_ratio: float) -> TrainingSettings:
        return self.schedule(settings, loss_ratio) if self.schedule else settings
