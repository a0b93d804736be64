"""MNIST (LeCun, Cortes and Burges), from the IDX files in torchvision's layout."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from flare_common import Site
from flare_common.errors import FlareError
from flare_tasks.downloads import data_folder, download
from flare_tasks.splits import LabelledOptions, share

CLASSES = 10
SIDE = 28
UNSIGNED_BYTES = 0x0800

Bytes = NDArray[np.uint8]


class MnistOptions(LabelledOptions):
    """How many of the images a fleet shares, and how."""

    examples: int = Field(6000, ge=1)


class Digits(Dataset[tuple[Tensor, Tensor]]):
    """Indexed like a TensorDataset, in a quarter of the memory: pixels stay bytes until drawn."""

    def __init__(self, images: Bytes, labels: Bytes) -> None:
        self._images, self._labels = images[:, None], torch.from_numpy(labels.astype(np.int64))

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, rows: Any) -> tuple[Tensor, Tensor]:
        pixels = np.divide(self._images[rows], 255, dtype=np.float32)
        return torch.from_numpy(pixels), self._labels[rows]

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, Tensor]]:
        return list(zip(*self[rows], strict=True))


def device_share(site: Site, options: MnistOptions) -> Digits:
    images, labels = _read(site, "train", options.examples)
    rows = share(labels.astype(np.int64), site, options)
    return Digits(images[rows], labels[rows])


def test_set(site: Site, options: MnistOptions) -> TensorDataset:
    return TensorDataset(*Digits(*_read(site, "t10k", options.test_examples))[:])


def _read(site: Site, part: str, limit: int | None) -> tuple[Bytes, Bytes]:
    folder = data_folder(site)
    names = f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"
    for raw in (folder, folder / "raw", folder / "MNIST" / "raw"):
        if all((raw / name).is_file() for name in names):
            break
    else:
        download("MNIST", folder, f"MNIST/raw/{names[0]} and its labels", lambda: _fetch(folder))
    images, labels = _map_idx(raw / names[0], (SIDE, SIDE)), _map_idx(raw / names[1], ())
    if len(images) != len(labels) or labels.max(initial=0) >= CLASSES:
        raise FlareError(f"{raw / names[1]} does not hold one digit for each image. Replace it.")
    return images[:limit], labels[:limit]


def _map_idx(path: Path, item: tuple[int, ...]) -> Bytes:
    """Map rather than read, because a device wants a hundredth of the file."""
    start = 4 * (2 + len(item))
    try:
        header = np.fromfile(path, dtype=">u4", count=2 + len(item)).tolist()
        count = (path.stat().st_size - start) // math.prod(item)
        if header == [UNSIGNED_BYTES + 1 + len(item), count, *item]:
            return np.asarray(np.memmap(path, np.uint8, "r", start, (count, *item)))
    except OSError as error:
        raise FlareError(f"Cannot read {path}: {error.strerror}.") from error
    raise FlareError(f"{path} is cut short or is not an unpacked MNIST file. Replace it.")


def _fetch(folder: Path) -> None:
    from torchvision.datasets import MNIST  # Slow to import, so only a download pays for it.

    MNIST(folder, download=True)
