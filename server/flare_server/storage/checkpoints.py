"""Whole copies of the server's state, so that resuming replays only the journal's end."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from flare_common.errors import FlareError
from flare_common.storage.tensor_file import DamagedFileError, TensorFile, write_tensors

log = logging.getLogger(__name__)


class Snapshots:
    """Keeps two, so that one damaged file loses nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def rounds(self) -> list[int]:
        paths = self._folder.glob("snapshot-*.safetensors")
        return sorted(int(path.stem.removeprefix("snapshot-")) for path in paths)

    def save(self, round: int, state: Mapping[str, Tensor]) -> None:
        write_tensors(self._path(round), state, {"round": round})
        for old in self.rounds()[:-2]:
            self._path(old).unlink()

    def restore(self, blank: Callable[[int], Mapping[str, Tensor]], last_round: int) -> int:
        """Fill `blank(round)` from the newest good snapshot, and return its round."""
        for round in reversed(self.rounds()):
            if round > last_round:
                raise FlareError(
                    f"The journal in {self._folder} is older than {self._path(round).name}. "
                    "Restore the whole folder from one backup."
                )
            try:
                file = TensorFile(self._path(round))
                for name, tensor in blank(round).items():
                    if name in file:  # State that a later release added starts blank.
                        file.read_into(name, tensor)
                return round
            except DamagedFileError as error:
                log.warning("%s", error)
        raise FlareError(
            f"No snapshot in {self._folder} can be read. Restore the folder from a backup, or "
            "start a new run with --init and a file from its models folder."
        )

    def _path(self, round: int) -> Path:
        return self._folder / f"snapshot-{round}.safetensors"
