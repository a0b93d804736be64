"""A block on the wire: its own bytes, or under one a weight while most still lie on their grid."""

import zlib

import numpy as np
from numpy.typing import NDArray

from flare_common.model.layout import Layout
from flare_common.model.replica import Replica
from flare_common.model.rounding import Grids
from flare_common.protocol.wire import round_pb2 as wire

OFF_THE_GRID = -128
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
    codes = (steps - centre).clip(OFF_THE_GRID, 127).astype(np.int8)
    codes[_values(codes, centre, step).view("<u4") != values.view("<u4")] = OFF_THE_GRID
    huffman = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    packed = wire.Block(
        number=number,
        data=values[codes == OFF_THE_GRID].tobytes(),
        codes=huffman.compress(codes.tobytes()) + huffman.flush(),
        centre=centre,
    )
    return min(plain, packed, key=wire.Block.ByteSize)


def read_block(block: wire.Block, layout: Layout, grids: Grids) -> bytes:
    if not block.codes:
        return block.data
    _, start, stop = layout.blocks[block.number]
    if (step := _step(layout, block.number, grids)) is None:
        raise ValueError("a block has codes but no grid")
    try:
        unpacked = zlib.decompressobj(wbits=-15).decompress(block.codes, (stop - start) // 4 + 1)
    except zlib.error as error:
        raise ValueError("a block's codes are damaged") from error
    codes = np.frombuffer(unpacked, np.int8)
    apart = codes == OFF_THE_GRID
    if 4 * len(codes) != stop - start or 4 * apart.sum() != len(block.data):
        raise ValueError("a block has the wrong length")
    values = _values(codes, block.centre, step)
    values[apart] = np.frombuffer(block.data, "<f4")
    return values.tobytes()


def _step(layout: Layout, number: int, grids: Grids) -> np.float32 | None:
    if number >= len(layout.block_starts):
        return None
    grid = grids.get(int(np.searchsorted(layout.ends, layout.block_starts[number], side="right")))
    return None if grid is None else grid.step


def _values(codes: NDArray[np.int8], centre: int, step: np.float32) -> NDArray[np.float32]:
    return (codes.astype(np.int64) + centre).astype("<f4") * step
