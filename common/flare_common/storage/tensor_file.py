"""Private state on disk: flat tensors and a few facts, versioned, checksummed and atomic."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from flare_common.errors import DamagedFileError, FlareError, TransientError
from flare_common.storage.files import replacing, scratch_beside

FORMAT = 2
SLICE = 1 << 21


def write_tensors(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    flat = {name: tensor.detach().cpu().view(-1) for name, tensor in tensors.items()}
    checksums = {name: checksum_of(tensor) for name, tensor in flat.items()}
    header = json.dumps({"format": FORMAT, "facts": facts, "checksums": checksums})
    write_safetensors(path, flat, {"header": header, "crc": zlib.crc32(header.encode())}, 0o600)


def write_safetensors(
    path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, object], mode: int = 0o644
) -> None:
    with replacing(path, mode) as draft, scratch_beside(path) as scratch:
        try:
            save_file(tensors, scratch / path.name, {k: str(v) for k, v in metadata.items()})
            (scratch / path.name).replace(draft)
        except SafetensorError as error:
            raise TransientError(f"Cannot write {path}: {error}.") from error


class TensorFile:
    """Reads what `write_tensors` wrote, and checks each tensor against its checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            metadata = file.metadata() or {}
            if metadata["crc"] != str(zlib.crc32(metadata["header"].encode())):
                raise DamagedFileError(path, "its header fails its checksum")
        header = json.loads(metadata["header"])
        if header["format"] > FORMAT:
            raise FlareError(f"{path} was written by a later flare-fl. Upgrade to open it.")
        self.facts: dict[str, Any] = header["facts"]
        self._checksums = header["checksums"]

    def __contains__(self, name: str) -> bool:
        return name in self._checksums

    def read(self, name: str) -> Tensor:
        with self._opened() as file:
            tensor: Tensor = file.get_tensor(name).clone()
        self._check(name, checksum_of(tensor))
        return tensor

    def read_into(self, name: str, target: Tensor) -> None:
        checksum = 0
        flat = target.detach().view(-1)
        for start in range(0, len(flat), SLICE):
            # Opened for each slice, so that the file's mapped pages never add up in memory.
            with self._opened() as file:
                piece = file.get_slice(name)[start : min(start + SLICE, len(flat))]
                flat[start : start + SLICE] = piece
                checksum = checksum_of(piece, checksum)
        self._check(name, checksum)

    def _check(self, name: str, checksum: int) -> None:
        if checksum != self._checksums.get(name):
            raise DamagedFileError(self.path, f"'{name}' fails its checksum")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, "pt") as file:
                yield file
        except (SafetensorError, KeyError, FileNotFoundError) as error:
            raise DamagedFileError(self.path, error) from error


def checksum_of(tensor: Tensor, start: int = 0) -> int:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data, start) if len(flat) else start
