"""Some coordinates of the flat weight vector, with a value for each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Values = NDArray[np.float32]


@dataclass(frozen=True)
class Entries:
    """Strictly increasing indices and their values. No indices means every coordinate."""

    indices: Indices | None
    values: Values
    slope: float | None = None
    """Of an update: how the loss still falls along the last delta, from -1 (it rises) to 1."""

    def __len__(self) -> int:
        return len(self.values)
