"""Entries to bytes and back. docs/reference/codec.md defines the format."""

from flare_common.codec.payload import (
    MAX_SIZE,
    PayloadError,
    capacity,
    decode,
    decode_many,
    encode_floats,
    encode_within,
    floats_limit,
)

__all__ = [
    "MAX_SIZE",
    "PayloadError",
    "capacity",
    "decode",
    "decode_many",
    "encode_floats",
    "encode_within",
    "floats_limit",
]
