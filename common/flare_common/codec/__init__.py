"""Entries to bytes and back. docs/reference/codec.md defines the format."""

from flare_common.codec.payload import (
    MAX_SIZE,
    PayloadError,
    decode,
    decode_many,
    encode_floats,
    encode_signs,
    floats_limit,
    signs_capacity,
)

__all__ = [
    "MAX_SIZE",
    "PayloadError",
    "decode",
    "decode_many",
    "encode_floats",
    "encode_signs",
    "floats_limit",
    "signs_capacity",
]
