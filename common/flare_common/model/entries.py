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

    def __len__(self) -> int:
        return len(self.values)
