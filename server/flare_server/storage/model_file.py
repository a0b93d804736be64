"""Models in safetensors files that carry their own checksums. Reading one needs no torch."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError, safe_open

from flare_common.errors import DamagedFileError, FlareError
from flare_common.storage.files import replacing

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2
"""Format 1 had no checksums, and every file held the whole model."""
PIECE = 1 << 20
SEAL = ("flare_format", "flare_checksums", "flare_base", "flare_crc")

Checksums = dict[str, int]


class ModelFile:
    """Stays readable until it is closed, even if a live run deletes or replaces it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb")
        except FileNotFoundError:
            raise
        except OSError as error:
            raise FlareError(f"Cannot read {path}: {error.strerror}.") from error
        try:
            self._read_header()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def pieces(self, name: str) -> Iterator[bytes]:
        """A tensor's bytes. If they are not those written, this raises after the last."""
        start, stop = self.tensors[name]["data_offsets"]
        self._file.seek(self._data + start)
        checksum = 0
        for at in range(start, stop, PIECE):
            piece = self._file.read(min(PIECE, stop - at))
            checksum = zlib.crc32(piece, checksum)
            yield piece
        if checksum != self.checksums.get(name, checksum):
            raise DamagedFileError(self.path, f"'{name}' fails its checksum")

    def check(self) -> None:
        for name in self.tensors:
            for _ in self.pieces(name):
                pass

    def read_into(self, name: str, target: "Tensor") -> None:
        import torch

        flat, at = target.detach().view(-1).view(torch.uint8), 0
        for piece in self.pieces(name):
            flat[at : at + len(piece)] = torch.frombuffer(bytearray(piece), dtype=torch.uint8)
            at += len(piece)

    def _read_header(self) -> None:
        try:
            with safe_open(self.path, "numpy"):  # It checks the types, the shapes and the length.
                length = int.from_bytes(self._file.read(8), "little")
                self.tensors: dict[str, dict[str, Any]] = json.loads(self._file.read(length))
        except (SafetensorError, ValueError) as error:
            raise DamagedFileError(
                self.path, "it is cut short, or its header is garbled"
            ) from error
        self._data = 8 + length
        stored: dict[str, str] = self.tensors.pop("__metadata__", {})
        self.metadata = {key: value for key, value in stored.items() if key not in SEAL}
        self.checksums: Checksums = {}
        self.base: Checksums = {}
        """Of the frozen tensors, which this file leaves to another."""
        if not stored.keys() & {*SEAL}:
            # Format 1 named a compiled model's tensors by way of its wrapper.
            self.tensors = {name.replace("_orig_mod.", ""): t for name, t in self.tensors.items()}
            return
        if stored.pop("flare_crc", None) != _crc_of(stored):
            raise DamagedFileError(self.path, "its header fails its checksum")
        if int(stored["flare_format"]) > FORMAT:
            raise FlareError(f"{self.path} was written by a later flare-fl. Upgrade to open it.")
        self.checksums = json.loads(stored["flare_checksums"])
        self.base = json.loads(stored["flare_base"])
        if self.checksums.keys() != self.tensors.keys():
            raise DamagedFileError(self.path, "its tensors are not those that were written")


def write_model(
    path: Path, tensors: "dict[str, Tensor]", metadata: Mapping[str, str], base: Checksums
) -> None:
    from flare_common.storage.tensor_file import write_safetensors

    write_safetensors(path, tensors, _sealed(metadata, checksums_of(tensors), base))


def write_whole(path: Path, model: ModelFile, base: ModelFile | None) -> None:
    """Write a plain safetensors file of `model` and its base, checking each byte on the way."""
    sources = dict.fromkeys(model.tensors, model)
    sources |= dict.fromkeys(model.base, base) if base else {}
    sizes = {name: _size(file.tensors[name]) for name, file in sources.items()}
    # By the largest power of two in each size, so that every tensor is aligned for its type.
    names = sorted(sources, key=lambda name: (-min(sizes[name] & -sizes[name], 16), name))
    checksums = model.checksums | model.base
    header: dict[str, Any] = {
        "__metadata__": _sealed(model.metadata, checksums, {}) if checksums else model.metadata
    }
    at = 0
    for name in names:
        header[name] = sources[name].tensors[name] | {"data_offsets": [at, at := at + sizes[name]]}
    text = json.dumps(header, separators=(",", ":"), sort_keys=True).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(sources[name].pieces(name))
        if base:
            base.close()  # It may be the file at `path`, and Windows replaces no open file.


def checksums_of(tensors: "Mapping[str, Tensor]") -> Checksums:
    from flare_common.storage.tensor_file import checksum_of

    return {name: checksum_of(tensor) for name, tensor in tensors.items()}


def _size(entry: Mapping[str, Any]) -> int:
    start, stop = entry["data_offsets"]
    return int(stop - start)


def _sealed(metadata: Mapping[str, str], checksums: Checksums, base: Checksums) -> dict[str, str]:
    sealed = {**metadata, "flare_format": str(FORMAT)}
    for key, value in (("flare_checksums", checksums), ("flare_base", base)):
        sealed[key] = json.dumps(value, separators=(",", ":"), sort_keys=True)
    return sealed | {"flare_crc": _crc_of(sealed)}


def _crc_of(metadata: Mapping[str, str]) -> str:
    return str(zlib.crc32(json.dumps(metadata, sort_keys=True).encode()))
