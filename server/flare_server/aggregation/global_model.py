"""The global model and the aggregator's state, kept in step with the journal."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from flare_common import codec
from flare_common.algorithms import find_algorithm
from flare_common.algorithms.base import ServerRound, WeightedUpdate
from flare_common.errors import FlareError
from flare_common.model.entries import Entries
from flare_common.model.replica import Replica
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings
from flare_common.storage.tensor_file import TensorFile, write_tensors
from flare_server.storage.checkpoints import Snapshots
from flare_server.storage.journal import CountedUpdate, Journal, Round

SNAPSHOT_ROUNDS = 1000
SNAPSHOT_BYTES = 16_000_000
SOONEST_SNAPSHOT = 4


class GlobalModel:
    def __init__(self, folder: Path, weights: Weights, settings: TrainingSettings) -> None:
        self.weights = weights
        self.layout = weights.layout
        algorithm = find_algorithm(settings.algorithm)
        self._new_aggregator = partial(algorithm.aggregator, self.layout, settings)
        self.aggregator = self._new_aggregator()
        self.replica = Replica(weights, weights.flat.to("cpu", torch.float32, copy=True))
        self.digest = self.replica.digest
        self.delta = b""
        """The last round's."""
        self.snapshots = Snapshots(folder)
        self._origin = folder / "origin.safetensors"
        self._snapshot_round = 0
        self._bytes_since_snapshot = 0

    def save_origin(self) -> None:
        write_tensors(self._origin, self.weights.origin, {})
        self.snapshot()

    def restore(self, journal: Journal) -> None:
        """Load the newest snapshot, and replay the journal's rounds since."""
        origin, last = TensorFile(self._origin), journal.last_round()
        for name, tensor in self.weights.origin.items():
            origin.read_into(name, tensor)
        self._snapshot_round = self.snapshots.restore(self._blank_state, last)
        self.replica = Replica(self.weights, self.replica.values, self._snapshot_round)
        try:
            for number in range(self._snapshot_round + 1, last + 1):
                self._replay(journal.round(number), journal.updates(number))
        except codec.PayloadError as error:
            raise self._damaged() from error
        self.digest = self.replica.digest
        newest = journal.round(last)
        if newest is None or (last and newest.digest != str(self.digest)):
            raise self._damaged()
        self.delta = newest.delta

    def advance(self, updates: Sequence[WeightedUpdate], fleet: int, update_bytes: int) -> Round:
        self._apply(self._aggregate(updates, fleet), update_bytes)
        self.digest = self.replica.digest
        return Round(self.replica.round, self.delta, str(self.digest), fleet)

    @property
    def snapshot_due(self) -> bool:
        rounds = self.replica.round - self._snapshot_round
        heavy = self._bytes_since_snapshot >= SNAPSHOT_BYTES and rounds >= SOONEST_SNAPSHOT
        return heavy or rounds >= SNAPSHOT_ROUNDS

    def snapshot(self) -> None:
        self.snapshots.save(self.replica.round, self._state(self.replica.round))
        self._snapshot_round, self._bytes_since_snapshot = self.replica.round, 0

    def _replay(self, round: Round | None, counted: Sequence[CountedUpdate]) -> None:
        if round is None:
            raise self._damaged()
        if self.aggregator.state:
            updates = []
            decoded = codec.decode_many([update.payload for update in counted], self.layout.size)
            for update, entries in zip(counted, decoded, strict=True):
                if not isinstance(entries, Entries):
                    raise entries
                updates.append(WeightedUpdate(entries, update.weight, update.scale))
            # For its state alone. The weights follow the recorded delta, as every replica did.
            self._aggregate(updates, round.fleet)
        self._apply(round.delta, sum(len(update.payload) for update in counted))

    def _aggregate(self, updates: Sequence[WeightedUpdate], fleet: int) -> bytes:
        server = ServerRound(self.replica.round + 1, self.replica.values, fleet)
        return self.aggregator.aggregate(updates, server)

    def _apply(self, delta: bytes, update_bytes: int) -> None:
        self.delta = delta
        self.replica.apply(codec.decode(delta, self.layout.size))
        self._bytes_since_snapshot += len(delta) + update_bytes

    def _state(self, round: int) -> dict[str, Tensor]:
        """Round 0 leaves out the aggregator's, which is still as it was made."""
        arrays = self.aggregator.state if round else {}
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return state | {"weights": self.replica.values}

    def _blank_state(self, round: int) -> dict[str, Tensor]:
        self.aggregator = self._new_aggregator()  # A damaged snapshot may have half filled it.
        return self._state(round)

    def _damaged(self) -> FlareError:
        return FlareError(
            f"The journal in {self._origin.parent} does not replay to the model it recorded. "
            "Restore the folder from a backup, or start a new run with --init."
        )
