"""Rounded numbers on the wire: a signed byte each, Huffman coded."""

import zlib

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.int8]

APART = -128
"""Stands for a number that no code gives exactly, and that travels beside the codes."""


def deflate(codes: Codes) -> bytes:
    huffman = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    return huffman.compress(codes.tobytes()) + huffman.flush()


def inflate(data: bytes, count: int) -> Codes:
    try:
        codes = zlib.decompressobj(wbits=-15).decompress(data, count + 1)
    except zlib.error as error:
        raise ValueError("the codes are damaged") from error
    if len(codes) != count:
        raise ValueError("the codes have the wrong length")
    return np.frombuffer(codes, np.int8)
