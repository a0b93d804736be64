"""The global model, and the aggregator that moves it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flare_common import codec
from flare_common.algorithms import find_algorithm
from flare_common.algorithms.base import ServerRound, WeightedUpdate
from flare_common.model.replica import Replica
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings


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

    def loaded(self) -> Weights:
        """The task's model, made to compute with these weights and buffers."""
        self.weights.load(self.replica.values, self.buffers)
        return self.weights
