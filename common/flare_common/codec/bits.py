"""Unsigned fields of varying width, packed least significant bit first."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
# Fields and their widths. A flag is a width of 0 or 1.
Run = tuple[Integers | Flags, Integers | Flags]

# Elements worked on at once, so that the temporaries stay in the processor's cache.
BLOCK = 8192
# A field is shifted by up to 31 bits inside a 64-bit word.
MAX_WIDTH = 32
# On a short array, converting a Python int takes numpy as long as the arithmetic.
ZERO, ONE, _THREE, _SEVEN = map(np.array, (0, 1, 3, 7))


def pack(runs: Sequence[Run]) -> bytes:
    """Join the fields, each smaller than 2**width, and pad the last byte with zeros."""
    parts = []
    carry = carry_width = 0
    for fields, widths in _blocks(runs):
        starts = widths.cumsum(dtype=np.int64)
        starts += carry_width
        length = int(starts[-1])
        starts -= widths
        # One 64-bit word for every 32 bits of output, so that no field straddles two words.
        words = np.zeros(length // 32 + 2, "<i8")
        words[0] = carry
        np.add.at(words, starts >> 5, fields << (starts & 31))
        halves = words.view("<u4")
        halves[2::2] |= halves[1:-1:2]
        packed = halves[::2].tobytes()
        whole, carry_width = divmod(length, 8)
        parts.append(packed[:whole])
        carry = packed[whole]
    return b"".join([*parts, bytes([carry] if carry_width else [])])


def _blocks(runs: Sequence[Run]) -> Iterator[Run]:
    """Cut long runs into blocks; join short ones, which would each cost a dozen numpy calls."""
    if sum(len(fields) for fields, _ in runs) <= BLOCK:
        fields, widths = map(np.concatenate, zip(*runs, strict=True))
        yield fields, widths
        return
    for fields, widths in runs:
        for start in range(0, len(fields), BLOCK):
            yield fields[start : start + BLOCK], widths[start : start + BLOCK]


class Reader:
    """Reads several byte strings in step, one to a column.

    A lone string has no axis of columns, which halves the cost of a numpy call. Reading past the
    end of a string gives arbitrary bits, so the caller must check `unread`.
    """

    def __init__(self, strings: Sequence[bytes], skip: int) -> None:
        self.columns = (len(strings),) if len(strings) > 1 else ()
        data = b"".join([*strings, bytes(8)])
        lengths = np.array([8 * len(string) for string in strings], np.int64)
        # The 64 bits that start at each byte.
        self._words = np.ndarray(len(data) - 7, "<i8", data, strides=1).copy()
        # The bit that ends at each position.
        unpacked = np.unpackbits(np.frombuffer(b"\0" + data, np.uint8), bitorder="little")
        self._bits = unpacked[7:].view(np.bool_)
        self._ends: Integers = np.add.accumulate(lengths)
        self._cursors: Integers = (self._ends - lengths + skip).reshape(self.columns)

    @property
    def unread(self) -> list[int]:
        """The bits left in each string; negative where it was too short."""
        left: list[int] = (self._ends - self._cursors).tolist()
        return left

    def read(self, widths: Integers) -> Integers:
        """The next fields of each string, given a column of widths for each."""
        starts = self._advance(widths) - widths
        words = self._words.take(starts >> _THREE, mode="clip")
        fields: Integers = (words >> (starts & _SEVEN)) & ((ONE << widths) - ONE)
        return fields

    def read_bits(self, wanted: Flags) -> Flags:
        """The next bit wherever one is wanted, and False elsewhere."""
        ends = self._advance(wanted.astype(np.int64))
        return self._bits.take(ends, mode="clip") & wanted

    def _advance(self, widths: Integers) -> Integers:
        ends: Integers = np.add.accumulate(widths)
        ends += self._cursors
        self._cursors = ends[-1, ...]
        return ends
