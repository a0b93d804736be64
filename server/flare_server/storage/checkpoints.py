"""Whole copies of the server's state, so that resuming replays only the journal's end."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from flare_common import codec
from flare_common.algorithms.base import WeightedUpdate
from flare_common.errors import FlareError
from flare_common.model.entries import Entries
from flare_common.storage.tensor_file import DamagedFileError, TensorFile, write_tensors
from flare_server.aggregation.global_model import GlobalModel
from flare_server.storage.journal import Journal

log = logging.getLogger(__name__)

EVERY_ROUNDS = 1000
EVERY_BYTES = 16_000_000
SOONEST = 4
LAST_RESORT = "Restore the folder from a backup, or start a new run with --init and a kept model."


class Checkpoints:
    """Keeps two, so that one damaged file loses nothing."""

    def __init__(self, folder: Path, model: GlobalModel) -> None:
        self.bytes_since = 0
        """What the journal has taken in since the newest."""
        self._folder = folder
        self._model = model
        self._origin = folder / "origin.safetensors"
        self._newest = 0

    def rounds(self) -> list[int]:
        paths = self._folder.glob("snapshot-*.safetensors")
        return sorted(int(path.stem.removeprefix("snapshot-")) for path in paths)

    @property
    def due(self) -> bool:
        rounds = self._model.replica.round - self._newest
        return rounds >= (SOONEST if self.bytes_since >= EVERY_BYTES else EVERY_ROUNDS)

    def save(self) -> None:
        self._newest, self.bytes_since = self._model.replica.round, 0
        if not self._newest:
            write_tensors(self._origin, self._model.weights.origin, {})
        write_tensors(self._path(self._newest), self._state(self._newest), {"round": self._newest})
        for old in self.rounds()[:-2]:
            self._path(old).unlink()

    def restore(self, journal: Journal) -> None:
        """Load the newest good one, and replay the journal's rounds since."""
        model, origin, last = self._model, TensorFile(self._origin), journal.last_round()
        for name, tensor in model.weights.origin.items():
            origin.read_into(name, tensor)
        self._newest = self._load(last)
        model.start_at(self._newest, model.replica.values)
        replays = all(self._replay(journal, n) for n in range(self._newest + 1, last + 1))
        if not (replays and (end := journal.round(last)) and end.digest == str(model.digest)):
            raise FlareError(
                f"The journal in {self._folder} does not replay to the model it recorded. "
                + LAST_RESORT
            )
        model.delta = end.delta

    def _load(self, last_round: int) -> int:
        model = self._model
        for round in reversed(self.rounds()):
            if round > last_round:
                raise FlareError(
                    f"The journal in {self._folder} is older than {self._path(round).name}. "
                    "Restore the whole folder from one backup."
                )
            try:
                file = TensorFile(self._path(round))
                for name, tensor in self._state(round).items():
                    if name in file:  # State that a later release added starts blank.
                        file.read_into(name, tensor)
                return round
            except DamagedFileError as error:
                log.warning("%s", error)
                model.reset_aggregator(model.aggregator.settings)  # It may be half filled.
        raise FlareError(f"No checkpoint in {self._folder} can be read. {LAST_RESORT}")

    def _replay(self, journal: Journal, number: int) -> bool:
        model, round, counted = self._model, journal.round(number), journal.updates(number)
        if round is None:
            return False
        if model.aggregator.state:
            decoded = codec.decode_many([c.payload for c in counted], model.weights.layout.size)
            updates = [
                WeightedUpdate(entries, update.weight, update.scale)
                for update, entries in zip(counted, decoded, strict=True)
                if isinstance(entries, Entries)
            ]
            if len(updates) < len(counted):
                return False
            # For its state alone. The weights follow the recorded delta, as every replica did.
            model.aggregate(updates, round.fleet)
        try:
            model.apply(round.delta)
        except codec.PayloadError:
            return False
        self.bytes_since += len(round.delta) + sum(len(update.payload) for update in counted)
        return True

    def _state(self, round: int) -> dict[str, Tensor]:
        """Round 0 leaves out the aggregator's, which is still as it was made."""
        arrays = self._model.aggregator.state if round else {}
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return state | {"weights": self._model.replica.values}

    def _path(self, round: int) -> Path:
        return self._folder / f"snapshot-{round}.safetensors"
