"""The binary interpolative code for a set of indices, one tree level at a time.

Number the sorted indices from 1, and call the count of unsent coordinates below each its offset.
Offsets never decrease, from 0 at node 0 to `size - count` past the last node. Node i, whose lowest
set bit is `step`, is coded within the range that nodes `i - step` and `i + step` leave for it. So
clustered indices cost few bits, and every bit string names distinct indices below `size`.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from flare_common.codec.bits import BLOCK, ONE, ZERO, Flags, Integers, Reader, Run
from flare_common.model.entries import Indices

_MANTISSA_BITS, _EXPONENT_BIAS = np.array(52), np.array(1023)


def _steps(count: int) -> list[int]:
    return [1 << level for level in reversed(range(count.bit_length()))]


def _shape(choices: Integers) -> tuple[Integers, Integers, Integers]:
    """Truncated binary with the short codes at both ends, where clustered indices fall.

    Gives the width of a code, the first code that takes an extra bit, and how many codes do.
    """
    # The exponent of a float64 is floor(log2), exactly.
    width = (choices.astype(np.float64).view(np.int64) >> _MANTISSA_BITS) - _EXPONENT_BIAS
    codes = ONE << width
    extended = choices - codes
    return width, (codes - extended) >> ONE, extended


def _within(values: Integers, limits: Integers) -> Flags:
    """0 <= values < limits, in one comparison."""
    return values.view(np.uint64) < limits.view(np.uint64)


@lru_cache(maxsize=4)
def _neighbours(start: int) -> tuple[Integers, Integers]:
    """The nodes below and above that bound each node of a block. They suit a tree of any size."""
    nodes = np.arange(start, start + BLOCK)
    steps = nodes & -nodes
    return nodes - steps, nodes + steps


def _blocks(indices: Indices, size: int) -> Iterator[tuple[Integers, Integers]]:
    """Each node's place in its range, and the number of places there."""
    count = len(indices)
    offsets = np.arange(-1, count + 1)
    np.subtract(indices, offsets[1:-1], out=offsets[1:-1])
    offsets[0], offsets[-1] = 0, size - count
    for start in range(1, count + 1, BLOCK):
        stop = min(start + BLOCK, count + 1)
        below, above = _neighbours(start)
        low = offsets.take(below[: stop - start])
        high = offsets.take(above[: stop - start], mode="clip")
        yield offsets[start:stop] - low, high - low + ONE


def length(indices: Indices, size: int) -> int:
    """The bits that `write` takes for these sorted indices."""
    total = 0
    for place, choices in _blocks(indices, size):
        width, first, extended = _shape(choices)
        total += int(width.sum()) + int(np.count_nonzero(_within(place - first, extended << ONE)))
    return total


def length_limit(count: int, size: int) -> int:
    """The most bits that up to `count` indices can take."""
    # The ranges of one level do not overlap, and cost most when they are equal.
    levels = [(count + step) // (2 * step) for step in _steps(count)]
    return sum(math.ceil(nodes * (math.log2(size / nodes + 1) + 1)) for nodes in levels)


def write(indices: Indices, size: int) -> Iterator[Run]:
    """Fields and their widths: for each level from the root, its codes, then its extra bits."""
    if not len(indices):
        return
    blocks = []
    for place, choices in _blocks(indices, size):
        width, first, extended = _shape(choices)
        past = place - first
        extended <<= ONE
        has_extra = _within(past, extended)
        code = place - ((np.minimum(np.maximum(past, ZERO), extended) + ONE) >> ONE)
        blocks.append((code, width, (past & has_extra).astype(np.bool_), has_extra))
    codes, widths, extras, has_extras = map(np.concatenate, zip(*blocks, strict=True))
    for step in _steps(len(indices)):
        level = slice(step - 1, None, 2 * step)
        yield codes[level], widths[level]
        yield extras[level], has_extras[level]


def read_gaps(reader: Reader, count: int, size: int | Integers) -> Integers:
    """For each column, the distances from -1 through `count` sorted indices to `size`.

    A node splits the gap that its neighbours leave. `size` may differ by column.
    """
    gaps = np.empty((count + 1, *reader.columns), np.int64)
    gaps[:1] = size - count + 1
    for step in _steps(count):
        choices = gaps[: count + 1 - step : 2 * step]
        width, first, extended = _shape(choices)
        code = reader.read(width)
        past = code - first
        place = code + np.minimum(np.maximum(past, ZERO), extended)
        place += reader.read_bits(_within(past, extended))
        np.subtract(choices, place, gaps[step :: 2 * step])
        np.add(place, ONE, choices)
    return gaps
