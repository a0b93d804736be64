"""The decoder of docs/reference/codec.md, bit by bit, and a check of the real one against it."""

import math
import struct
from itertools import pairwise

from flare_common.codec import PayloadError, decode_many


class Refused(Exception):
    pass


def require(condition):
    if not condition:
        raise Refused


class Bits:
    def __init__(self, data):
        self.data, self.position = data, 0

    def read(self, width):
        value = 0
        for shift in range(width):
            byte, bit = divmod(self.position, 8)
            require(byte < len(self.data))
            value |= (self.data[byte] >> bit & 1) << shift
            self.position += 1
        return value

    def pad(self):
        require(self.read(-self.position % 8) == 0)


def read_indices(bits, count, size):
    offsets = {0: 0}
    for level in reversed(range(count.bit_length())):
        step = 2**level
        codes = []
        for node in range(step, count + 1, 2 * step):
            low = offsets[node - step]
            high = offsets[node + step] if node + step <= count else size - count
            choices = high - low + 1
            width = choices.bit_length() - 1
            extended = choices - 2**width
            codes.append((node, low, (2**width - extended) // 2, extended, bits.read(width)))
        for node, low, first, extended, code in codes:
            if code < first:
                place = code
            elif code < first + extended:
                place = 2 * code - first + bits.read(1)
            else:
                place = code + extended
            offsets[node] = low + place
    return [offsets[node] + node - 1 for node in range(1, count + 1)]


def read_levels(bits, count):
    width = bits.read(5)
    last = count - 1 + 2**width + bits.read(width)
    ends = [-1, *read_indices(bits, count - 1, last), last]
    return [end - before for before, end in pairwise(ends)]


def multiple(pattern, level):
    [value] = struct.unpack("<f", struct.pack("<I", pattern))
    try:
        return struct.unpack("<I", struct.pack("<f", value * level))[0]
    except OverflowError:
        raise Refused from None


def reference_decode(payload, size):
    """The indices (None when dense), the values' bit patterns and the note."""
    if not payload:
        return [], [], None
    bits = Bits(payload)
    kind = bits.read(3)
    require(kind in (1, 2, 3, 4, 5, 6))
    indices, count, note = None, size, None
    if kind != 1:
        width = 6
        while not bits.read(1):
            width += 1
        count = 2**width + bits.read(width) - 63
        require(count <= min(size, 8 * len(payload)))
        if kind >= 3:
            magnitude = bits.read(15)
            require(magnitude >= (0x80 if kind >= 5 else 1))
            if kind in (4, 6):
                note = bits.read(7) / 64 - 1
            patterns = [bits.read(1) << 31 | magnitude << 16 for _ in range(count)]
        if kind >= 5:
            patterns = [*map(multiple, patterns, read_levels(bits, count))]
        indices = read_indices(bits, count, size)
    bits.pad()
    if kind < 3:
        patterns = [bits.read(32) for _ in range(count)]
    require(bits.position == 8 * len(payload))
    require(all(math.isfinite(struct.unpack("f", struct.pack("I", p))[0]) for p in patterns))
    return indices, patterns, note


def plain(entries):
    indices = None if entries.indices is None else entries.indices.tolist()
    return indices, entries.values.view("uint32").tolist(), getattr(entries, "note", None)


def check_against_reference(payloads, size):
    """Both decoders refuse a payload, or give the same valid entries. Counts those accepted."""
    accepted = 0
    for payload, result in zip(payloads, decode_many(payloads, size), strict=True):
        try:
            indices, patterns, note = reference_decode(payload, size)
        except Refused:
            assert isinstance(result, PayloadError), payload.hex()
            continue
        assert not isinstance(result, PayloadError), payload.hex()
        assert plain(result) == (indices, patterns, note), payload.hex()
        if indices:
            assert indices == sorted(set(indices)) and indices[0] >= 0 and indices[-1] < size
        accepted += 1
    return accepted
