"""The base: a model's frozen tensors, which a run's folder holds once."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from flare_common.errors import DamagedFileError, FlareError
from flare_server.storage.model_file import Checksums, ModelFile, checksums_of, write_model

if TYPE_CHECKING:
    from torch import Tensor

PUBLISHED = "model.safetensors"


class MissingBaseError(FlareError):
    """No file holds the base whole."""


class Base:
    """It has a file of its own until the published model, which must be whole, holds it too."""

    def __init__(self, run: Path) -> None:
        self.path = run / "models" / "base.safetensors"
        self.tensors: dict[str, Tensor] = {}
        """The server's own, from which a lost file is written again."""
        self.checksums: Checksums = {}
        self._published = run / PUBLISHED
        self._replaceable = True
        """The task's `model()` makes it again."""

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.checksums)

    def hold(self, tensors: "dict[str, Tensor]", *, replaceable: bool = True) -> None:
        self.tensors, self.checksums = tensors, checksums_of(tensors)
        self._replaceable = replaceable

    def restore(self, fingerprint: str, first_release: Path) -> None:
        """Turn what `model()` has just made into the base that the run began with.

        A run with no fingerprint has its base in the file `first_release`.
        """
        from flare_common.storage.tensor_file import TensorFile

        def fits(file: ModelFile) -> bool:
            held = {name: file.checksums.get(name, -1) for name in self.tensors}
            return _fingerprint(held) == fingerprint

        def read(file: ModelFile | TensorFile) -> None:
            for name, tensor in self.tensors.items():
                file.read_into(name, tensor)

        made = self.fingerprint
        if fingerprint == made or not self.tensors:
            return
        if fingerprint:
            self._with_a_holder(fits, read, "Have model() make the same ones again")
        else:
            with suppress(DamagedFileError):  # The journal's digest then refuses a wrong model.
                read(TensorFile(first_release))
        self.hold(self.tensors)
        self._replaceable = self.fingerprint == made

    def use(self, checksums: Checksums, work: Callable[[ModelFile | None], None]) -> None:
        """Do `work` with a file that holds these tensors, or with another if that is damaged."""
        if not checksums:
            work(None)
            return
        remedy = "Start the run again, which writes them anew"
        self._with_a_holder(lambda file: _holds(file, checksums), work, remedy)

    def write(self, *, anew: bool = False) -> None:
        """See that a file holds it."""
        if not self.tensors:
            return
        held = [file.path for file in self._files() if _holds(file, self.checksums)]
        enough = self.path in held or (held and self._replaceable)
        if anew or not enough:
            tensors = {name: tensor.detach().cpu() for name, tensor in self.tensors.items()}
            write_model(self.path, tensors, {}, {})

    def published(self) -> None:
        """Someone may move the published model away, so what cannot be made again stays."""
        if self._replaceable:
            self.path.unlink(missing_ok=True)

    def _with_a_holder(
        self, fits: Callable[[ModelFile], bool], work: Callable[[ModelFile], None], remedy: str
    ) -> None:
        for file in filter(fits, self._files()):
            try:
                work(file)
                return
            except DamagedFileError as error:
                if error.path != file.path:
                    raise
        raise MissingBaseError(
            f"The model's frozen weights were in {self.path} or {self._published}, which is "
            f"missing or damaged. {remedy}, or put that file back."
        )

    def _files(self) -> Iterator[ModelFile]:
        for path in (self.path, self._published):
            with suppress(FileNotFoundError, DamagedFileError), ModelFile(path) as file:
                yield file


def _holds(file: ModelFile, checksums: Checksums) -> bool:
    return checksums.items() <= file.checksums.items()


def _fingerprint(checksums: Checksums) -> str:
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:16]
