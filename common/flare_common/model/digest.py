"""A linear checksum, so that changing some entries costs only those entries.

It finds accidents. It is no defence against someone who chooses the weights.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

BLOCK_WORDS = 1 << 16
Digests = NDArray[np.uint64]


@cache
def _keys(start: int, count: int) -> Digests:
    """Outputs `start + 1` onwards of SplitMix64 with seed 0, made odd."""
    z = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys: Digests = (z ^ (z >> np.uint64(31))) | np.uint64(1)
    return keys


WORD_KEYS = _keys(0, BLOCK_WORDS)


def block_digest(data: NDArray[np.uint8]) -> int:
    if len(data) % 4:
        data = np.pad(data, (0, -len(data) % 4))
    words = data.view("<u4")
    return int(np.dot(words, WORD_KEYS[: len(words)]))


def model_digest(blocks: Digests) -> int:
    return int(np.dot(blocks, _keys(BLOCK_WORDS, len(blocks))))
