"""The global model, and the aggregator that moves it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flare_common import codec
from flare_common.algorithms import find_algorithm
from flare_common.algorithms.base import ServerRound, WeightedUpdate
from flare_common.model.replica import Replica
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings


class ModelAt(NamedTuple):
    """The global model as one round left it."""

    round: int
    values: Tensor
    buffers: Mapping[str, Tensor]


class GlobalModel:
    """The server's replica, which every device's must equal."""

    def __init__(self, weights: Weights, settings: TrainingSettings) -> None:
        self.weights = weights
        self.algorithm = find_algorithm(settings.algorithm)
        self.reset_aggregator(settings)
        self.buffers: dict[str, Tensor] = {}
        self.buffers_round = -1
        """The round that the fleet measured them for."""
        self.start_at(0, weights.flat.to("cpu", torch.float32, copy=True))

    @property
    def has_buffers(self) -> bool:
        """Whether it can be evaluated and exported as it stands."""
        return not self.weights.layout.travelling or self.buffers_round == self.replica.round

    def reset_aggregator(self, settings: TrainingSettings) -> None:
        self.aggregator = self.algorithm.aggregator(self.weights.layout, settings)

    def start_at(self, round: int, values: Tensor) -> None:
        self.replica = Replica(self.weights, values, round)
        self.digest, self.delta = self.replica.digest, b""

    def aggregate(self, updates: Sequence[WeightedUpdate], fleet: int) -> bytes:
        """Step 4 of the paper: the next round's delta, from its updates."""
        server = ServerRound(self.replica.round + 1, self.replica.values, fleet)
        return self.aggregator.aggregate(updates, server)

    def apply(self, delta: bytes) -> None:
        self.replica.apply(codec.decode(delta, self.weights.layout.size))
        self.digest, self.delta = self.replica.digest, delta

    def copy(self) -> ModelAt:
        return ModelAt(self.replica.round, self.replica.values.clone(), self.buffers)

    def loaded(self, earlier: ModelAt | None = None) -> Weights:
        """The task's model, made to compute with these weights and buffers, or earlier ones."""
        self.weights.load(*earlier[1:] if earlier else (self.replica.values, self.buffers))
        return self.weights
