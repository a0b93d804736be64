"""Whole copies of the server's state, so that resuming replays only the journal's end."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from flare_common import codec
from flare_common.algorithms.base import WeightedUpdate
from flare_common.errors import DamagedFileError, FlareError
from flare_common.model.entries import Entries
from flare_common.model.weights import Weights
from flare_common.storage.files import set_aside
from flare_common.storage.tensor_file import TensorFile, write_tensors
from flare_server.aggregation.global_model import GlobalModel
from flare_server.storage.journal import Journal

log = logging.getLogger(__name__)

EVERY_ROUNDS = 1000
EVERY_BYTES = 16_000_000
SOONEST = 4


class Checkpoints:
    """Keeps two, so that one damaged file loses nothing."""

    def __init__(self, folder: Path, model: GlobalModel) -> None:
        self.bytes_since = 0
        """What the journal has taken in since the newest."""
        self.irreplaceable = False
        """The task cannot make the first model again, so a second checkpoint is due at once."""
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
        if self.irreplaceable and not self._newest:
            return True
        return rounds >= (SOONEST if self.bytes_since >= EVERY_BYTES else EVERY_ROUNDS)

    def begin(self) -> None:
        for round in filter(None, self.rounds()):  # The journal is a backup from before round 1.
            set_aside(self._path(round))
        write_tensors(self._origin, self._first_buffers(), {})
        self.save()

    def save(self) -> None:
        self._newest, self.bytes_since = self._model.replica.round, 0
        write_tensors(self._path(self._newest), self._state(self._newest), {"round": self._newest})
        for old in self.rounds()[:-2]:
            self._path(old).unlink()

    def restore(self, journal: Journal, first_model: Callable[[], Weights]) -> None:
        """Replay the journal from the newest one that leads to its last round.

        `first_model` stands in for the files of round 0. The last round's digest checks it too.
        """
        first_model, failures = cache(first_model), []
        rebuilt = self._restore_origin(first_model)
        last, stored = journal.last_round(), self.rounds()
        for start in [*(round for round in reversed(stored) if round <= last), None]:
            try:
                self._load(start, first_model)
            except DamagedFileError as error:
                failures.append(str(error))
                continue
            if self._leads_to_the_end(journal):
                break
            if start is not None:
                failures.append(f"It does not replay from {self._path(start).name}.")
        else:
            raise FlareError(
                f"The journal in {self._folder} cannot be brought back to the model it recorded. "
                f"{' '.join([*rebuilt, *failures]) or 'No checkpoint is as old as it.'} "
                "Restore the folder from a backup, or start a new run with --init and a kept model."
            )
        for failure in (*rebuilt, *failures):
            log.warning("%s Nothing is lost: the run resumes without that file.", failure)
        for round in stored:
            if start is None or round > start:
                set_aside(self._path(round))
        if rebuilt:
            write_tensors(self._origin, self._first_buffers(), {})
        if failures or start is None:
            self.save()

    def _first_buffers(self) -> dict[str, Tensor]:
        weights = self._model.weights
        return {spec.name: weights.origin[spec.name] for spec in weights.layout.travelling}

    def _restore_origin(self, first_model: Callable[[], Weights]) -> list[str]:
        tensors = self._first_buffers()
        try:
            file = TensorFile(self._origin)
            for name, tensor in tensors.items():
                file.read_into(name, tensor)
        except DamagedFileError as error:
            for name, tensor in tensors.items():
                tensor.detach().copy_(first_model().origin[name])
            return [str(error)]
        return []

    def _load(self, round: int | None, first_model: Callable[[], Weights]) -> None:
        model = self._model
        model.reset_aggregator(model.aggregator.settings)
        if round is None:
            model.replica.values.copy_(first_model().flat)
        else:
            file = TensorFile(self._path(round))
            for name, tensor in self._state(round).items():
                if name in file:  # State that a later release added starts blank.
                    file.read_into(name, tensor)
        self._newest, self.bytes_since = round or 0, 0
        model.start_at(self._newest, model.replica.values)

    def _leads_to_the_end(self, journal: Journal) -> bool:
        last = journal.last_round()
        replays = all(self._replay(journal, n) for n in range(self._newest + 1, last + 1))
        if not (replays and (end := journal.round(last)) and end.digest == str(self._model.digest)):
            return False
        self._model.delta = end.delta
        return True

    def _replay(self, journal: Journal, number: int) -> bool:
        model, round = self._model, journal.round(number)
        counted = [update for update in journal.updates(number) if update.weight]
        if round is None or (model.aggregator.state and not counted):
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
