"""The binary interpolative code for a set of indices, one tree level at a time.

Number the sorted indices from 1, and call the count of unsent coordinates below each its offset.
Offsets never decrease, from 0 at node 0 to `size - count` past the last node. Node i, whose lowest
set bit is `step`, is coded within the range that nodes `i - step` and `i + step` leave for it. So
clustered indices cost few bits, and every bit string names distinct indices below `size`.
"""

import math
from collections.abc import Iterator

import numpy as np

from flare_common.codec.bits import BLOCK, Flags, Integers, Reader, Run
from flare_common.model.entries import Indices


def _steps(count: int) -> list[int]:
    return [1 << level for level in reversed(range(count.bit_length()))]


def _shape(choices: Integers) -> tuple[Integers, Integers, Integers]:
    """Truncated binary with the short codes at both ends, where clustered indices fall.

    Gives the width of a code, the first code that takes an extra bit, and how many codes do.
    """
    width = (choices.astype(np.float64).view(np.int64) >> 52) - 1023  # floor(log2), exactly
    codes = 1 << width
    extended = choices - codes
    return width, (codes - extended) >> 1, extended


def _within(values: Integers, limits: Integers) -> Flags:
    """0 <= values < limits, in one comparison."""
    return values.view(np.uint64) < limits.view(np.uint64)


def _blocks(indices: Indices, size: int) -> Iterator[tuple[Integers, Integers]]:
    """Each node's place in its range, and the number of places there."""
    count = len(indices)
    offsets = np.arange(-1, count + 1)
    np.subtract(indices, offsets[1:-1], out=offsets[1:-1])
    offsets[0], offsets[-1] = 0, size - count
    for start in range(1, count + 1, BLOCK):
        stop = min(start + BLOCK, count + 1)
        nodes = np.arange(start, stop)
        steps = nodes & -nodes
        low = offsets.take(nodes - steps)
        yield offsets[start:stop] - low, offsets.take(nodes + steps, mode="clip") - low + 1


def length(indices: Indices, size: int) -> int:
    """The bits that `write` takes for these sorted indices."""
    total = 0
    for place, choices in _blocks(indices, size):
        width, first, extended = _shape(choices)
        total += int(width.sum()) + int(np.count_nonzero(_within(place - first, extended << 1)))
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
        extended <<= 1
        has_extra = _within(past, extended)
        code = place - ((np.minimum(np.maximum(past, 0), extended) + 1) >> 1)
        blocks.append((code, width, (past & has_extra).astype(np.bool_), has_extra))
    codes, widths, extras, has_extras = map(np.concatenate, zip(*blocks, strict=True))
    for step in _steps(len(indices)):
        level = slice(step - 1, None, 2 * step)
        yield codes[level], widths[level]
        yield extras[level], has_extras[level]


def read(reader: Reader, count: int, size: int | Integers) -> Indices:
    """A row of `count` sorted indices for each of the reader's rows. `size` may be a column."""
    offsets = np.full((len(reader.unread), (1 << count.bit_length()) + 1), size - count, np.int64)
    offsets[:, 0] = 0
    for step in _steps(count):
        low = offsets[:, : count + 1 - step : 2 * step]
        high = offsets[:, 2 * step : count + 1 + step : 2 * step]
        width, first, extended = _shape(high - low + 1)
        code = reader.read(width)
        past = code - first
        code += reader.read(_within(past, extended))
        code += np.minimum(np.maximum(past, 0), extended)
        np.add(low, code, out=offsets[:, step : count + 1 : 2 * step])
    return offsets[:, 1 : count + 1] + np.arange(count)
