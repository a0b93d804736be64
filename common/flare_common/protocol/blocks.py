"""A block on the wire: its own bytes, or under one a weight while most still lie on their grid."""

import numpy as np
from numpy.typing import NDArray

from flare_common.model.layout import Layout
from flare_common.model.replica import Replica
from flare_common.model.rounding import Grids
from flare_common.protocol.byte_codes import APART, Codes, deflate, inflate
from flare_common.protocol.wire import round_pb2 as wire

_FARTHEST_CENTRE = 2**23


def write_block(replica: Replica, number: int, grids: Grids) -> wire.Block:
    data = replica.read_block(number)
    plain = wire.Block(number=number, data=data.tobytes())
    if (step := _step(replica.layout, number, grids)) is None:
        return plain
    values = data.view("<f4")
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(values / step).clip(-_FARTHEST_CENTRE, _FARTHEST_CENTRE)
    centre = int(np.median(steps[:255]))
    codes = (steps - centre).clip(APART, 127).astype(np.int8)
    codes[_values(codes, centre, step).view("<u4") != values.view("<u4")] = APART
    packed = wire.Block(
        number=number,
        data=values[codes == APART].tobytes(),
        codes=deflate(codes),
        centre=centre,
    )
    return min(plain, packed, key=wire.Block.ByteSize)


def read_block(block: wire.Block, layout: Layout, grids: Grids) -> bytes:
    if not block.codes:
        return block.data
    _, start, stop = layout.blocks[block.number]
    if (step := _step(layout, block.number, grids)) is None:
        raise ValueError("a block has codes but no grid")
    codes = inflate(block.codes, (stop - start) // 4)
    apart = codes == APART
    if 4 * apart.sum() != len(block.data):
        raise ValueError("a block has the wrong length")
    values = _values(codes, block.centre, step)
    values[apart] = np.frombuffer(block.data, "<f4")
    return values.tobytes()


def block_bytes(block: wire.Block) -> int:
    """Its payload."""
    return len(block.data) + len(block.codes)


def _step(layout: Layout, number: int, grids: Grids) -> np.float32 | None:
    if number >= len(layout.block_starts):
        return None
    grid = grids.get(int(np.searchsorted(layout.ends, layout.block_starts[number], side="right")))
    return None if grid is None else grid.step


def _values(codes: Codes, centre: int, step: np.float32) -> NDArray[np.float32]:
    return np.asarray((codes.astype(np.int64) + centre).astype("<f4") * step)
