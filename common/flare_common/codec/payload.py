"""The payload's header and its forms of value: dense, floats, and multiples of one magnitude."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flare_common.codec import bits, interpolative
from flare_common.codec.budget import most_that_fits, scattered_count
from flare_common.codec.quantiser import Quantiser
from flare_common.model.entries import Entries, Indices, Values

MAX_SIZE = 1 << (bits.MAX_WIDTH + 1)

_DENSE, _FLOATS, _SIGNS, _SIGNS_AND_NOTE, _LEVELS, _LEVELS_AND_NOTE = 1, 2, 3, 4, 5, 6
_WITH_LEVELS = {_SIGNS: _LEVELS, _SIGNS_AND_NOTE: _LEVELS_AND_NOTE}
_KIND_BITS = 3
_COUNT_ORDER = 6
_HEADER_BYTES = 9  # enough for the kind and a count of MAX_SIZE
_MAGNITUDE_BITS = 15  # a bfloat16 without its sign
_LEAST_NORMAL = 0x80
_EXCESS_BITS = 5
_NOTE_BITS = 7
_ZERO_NOTE = 1 << (_NOTE_BITS - 1)
_SHARED_BITS = {_SIGNS: _MAGNITUDE_BITS, _SIGNS_AND_NOTE: _MAGNITUDE_BITS + _NOTE_BITS}
_SHARED_BITS |= {_WITH_LEVELS[kind]: width for kind, width in _SHARED_BITS.items()}
# How many times more entries than scattered ones clustering is allowed to fit in.
_CLUSTERING = 3
# With less than a bit for this many weights, bits go further on more entries than on levels.
_SPARSE = 100

_CUT_SHORT = "The payload is cut short."
_TRAILING = "The payload has data after its last entry."
_NOT_FINITE = "The payload holds a NaN or an infinite value."


class PayloadError(ValueError):
    """These bytes, or these entries, are not a valid payload for a model of this size."""


@dataclass(frozen=True)
class Noted(Entries):
    """Entries that come with a number from -1 to 1, whose meaning is the algorithm's."""

    note: float


def encode_floats(entries: Entries, size: int) -> bytes:
    """Encode exact float32 values: dense when `entries.indices` is None, sparse otherwise."""
    indices, values = entries.indices, entries.values.astype("<f4", copy=False)
    if len(values) != (size if indices is None else len(indices)):
        raise PayloadError("There must be one value for each coordinate.")
    if not np.isfinite(values).all():
        raise PayloadError(_NOT_FINITE)
    if not len(values):
        return b""
    head = bytes([_DENSE]) if indices is None else _pack(_FLOATS, [], indices, size)
    return b"".join([head, np.ascontiguousarray(values).data])


def floats_limit(count: int, size: int) -> int:
    """The longest payload that `encode_floats` can give for up to `count` entries."""
    if not (count := min(count, size)):
        return 0
    return (_header_length(count) + interpolative.length_limit(count, size) + 7) // 8 + 4 * count


def encode_within(
    indices: Indices, values: Values, size: int, budget: int, note: float | None = None
) -> tuple[bytes, Entries]:
    """Encode candidates in as much detail as fits `budget` bytes, as multiples of one magnitude.

    Candidates come best first. Returns the payload and the entries that it decodes to.
    """
    if not np.isfinite(values).all():
        raise PayloadError(_NOT_FINITE)
    room, offered = 8 * budget, values.nonzero()[0]
    if not (room > 0 and len(offered)):
        return b"", _nothing()
    quantiser = Quantiser(indices[offered], values[offered], room * _SPARSE < size)
    kind = _SIGNS if note is None else _SIGNS_AND_NOTE

    def cost(effort: int) -> int:
        places, levels = quantiser.levels(effort)
        fixed = _header_length(len(places)) + _SHARED_BITS[kind] + len(places)
        return fixed + interpolative.length(quantiser.indices[places], size) + _level_bits(levels)

    if not (effort := most_that_fits(cost, room, quantiser.most_effort, size, len(offered))):
        return b"", _nothing()
    places, levels = quantiser.levels(effort)
    chosen, signs = quantiser.indices[places], quantiser.values[places] < 0
    top_level = int(levels.max())
    magnitude = _magnitude_field(quantiser.step(places, levels), top_level)
    shared = magnitude | _note_field(note) << _MAGNITUDE_BITS
    runs: list[bits.Run] = [
        (np.array([shared]), np.array([_SHARED_BITS[kind]])),
        (signs, np.ones(len(signs), np.bool_)),
    ]
    rounded = _signed(np.array([magnitude]), signs)
    if top_level > 1:
        kind, rounded = _WITH_LEVELS[kind], _multiples(rounded, levels)
        runs += _write_levels(levels)
    return _pack(kind, runs, chosen, size), _entries(chosen, rounded, kind, shared)


def capacity(size: int, budget: int) -> int:
    """How many candidates are worth offering to `encode_within`."""
    room = 8 * budget
    if room >= size:
        return size
    return min(room, _CLUSTERING * scattered_count(room, size)) if room > 0 else 0


def decode(payload: bytes, size: int) -> Entries:
    """Decode untrusted bytes, in time and memory proportional to their length."""
    [result] = decode_many([payload], size)
    if isinstance(result, PayloadError):
        raise result
    return result


def decode_many(payloads: Sequence[bytes], size: int) -> list[Entries | PayloadError]:
    """Decode each payload or say why not. Those of one kind and count are decoded together."""
    results: dict[int, Entries | PayloadError] = {}
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for place, payload in enumerate(payloads):
        try:
            if not payload:
                results[place] = _nothing()
            elif payload[0] == _DENSE:
                results[place] = Entries(None, _floats(payload, 1, size))
            else:
                groups[_read_header(payload, size)].append(place)
        except PayloadError as error:
            # A traceback would tie every payload into a reference cycle with this frame.
            results[place] = error.with_traceback(None)
    for (kind, count), places in groups.items():
        decoded = _decode_group([payloads[place] for place in places], kind, count, size)
        results.update(zip(places, decoded, strict=True))
    return [results[place] for place in range(len(payloads))]


def _nothing() -> Entries:
    return Entries(np.empty(0, np.int64), np.empty(0, np.float32))


def _count_width(count: int) -> int:
    """The count is in an Exp-Golomb code: a unary part, then a field of this width."""
    return (count - 1 + (1 << _COUNT_ORDER)).bit_length() - 1


def _header_length(count: int) -> int:
    return _KIND_BITS + 2 * _count_width(count) - _COUNT_ORDER + 1


def _pack(kind: int, values: list[bits.Run], indices: Indices, size: int) -> bytes:
    if size > MAX_SIZE:
        raise PayloadError(f"A model can have at most {MAX_SIZE:,} trained weights.")
    if indices[0] < 0 or indices[-1] >= size or (indices[1:] <= indices[:-1]).any():
        raise PayloadError(f"Indices must be distinct, in order, and from 0 to {size - 1:,}.")
    width = _count_width(len(indices))
    zeros = width - _COUNT_ORDER
    rest = len(indices) - 1 + (1 << _COUNT_ORDER) - (1 << width)
    header = np.array([kind, 1 << zeros, rest]), np.array([_KIND_BITS, zeros + 1, width])
    return bits.pack([header, *values, *interpolative.write(indices, size)])


def _read_header(payload: bytes, size: int) -> tuple[int, int]:
    """The kind and count of a sparse payload, once it is known to be long enough for them."""
    rest, kind = divmod(int.from_bytes(payload[:_HEADER_BYTES], "little"), 1 << _KIND_BITS)
    if kind != _FLOATS and kind not in _SHARED_BITS:
        raise PayloadError("The payload is of an unknown kind.")
    if not rest:
        raise PayloadError("The payload has no count of entries.")
    unary = (rest & -rest).bit_length()
    top = 1 << (unary - 1 + _COUNT_ORDER)
    count = top + (rest >> unary) % top - (1 << _COUNT_ORDER) + 1
    value_bits = 32 * count if kind == _FLOATS else _SHARED_BITS[kind] + count
    if _header_length(count) + value_bits > 8 * len(payload):
        raise PayloadError(_CUT_SHORT)
    if count > size:
        raise PayloadError(f"The payload has {count:,} entries for {size:,} weights.")
    return kind, count


def _decode_group(
    payloads: list[bytes], kind: int, count: int, size: int
) -> list[Entries | PayloadError]:
    signs = kind != _FLOATS
    streams = payloads if signs else [payload[: -4 * count] for payload in payloads]
    reader = bits.Reader(streams, skip=_header_length(count))
    if signs:
        shared = reader.read(np.full((1, *reader.columns), _SHARED_BITS[kind]))
        magnitudes = shared & (1 << _MAGNITUDE_BITS) - 1
        fields = shared.ravel().tolist()
        signed = _signed(magnitudes, reader.read_bits(np.ones((count, *reader.columns), np.bool_)))
        least = 1
        if kind in _WITH_LEVELS.values():
            least, signed = _LEAST_NORMAL, _multiples(signed, _read_levels(reader, count))
        signed = _rows(signed)
        usable = ((magnitudes.ravel() >= least) & np.isfinite(signed).all(axis=1)).tolist()
    indices = np.add.accumulate(_rows(interpolative.read_gaps(reader, count, size)[:-1]), axis=1)
    indices -= bits.ONE

    results: list[Entries | PayloadError] = []
    for row, unread in enumerate(reader.unread):
        try:
            if unread < 0:
                raise PayloadError(_CUT_SHORT)
            if unread >= 8 or streams[row][-1] >> (8 - unread):
                raise PayloadError(_TRAILING)
            if not signs:
                values = _floats(payloads[row], len(streams[row]), count)
                results.append(Entries(indices[row], values))
            elif usable[row]:
                results.append(_entries(indices[row], signed[row], kind, fields[row]))
            else:
                raise PayloadError("The payload's magnitude is too small, too large or NaN.")
        except PayloadError as error:
            results.append(error.with_traceback(None))
    return results


def _rows(columns: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(columns.reshape(len(columns), -1).T)


def _floats(payload: bytes, start: int, count: int) -> Values:
    if excess := len(payload) - start - 4 * count:
        raise PayloadError(_TRAILING if excess > 0 else _CUT_SHORT)
    values = np.frombuffer(payload, "<f4", offset=start).astype(np.float32)
    if not np.isfinite(values).all():
        raise PayloadError(_NOT_FINITE)
    return values


def _level_bits(levels: bits.Integers) -> int:
    ends = levels.cumsum()
    if not (excess := int(ends[-1]) - len(levels)):
        return 0
    head = _EXCESS_BITS + excess.bit_length() - 1
    return head + interpolative.length(ends[:-1] - 1, int(ends[-1]) - 1)


def _write_levels(levels: bits.Integers) -> list[bits.Run]:
    """Their running totals rise strictly, as indices do, so the code for indices serves."""
    ends = levels.cumsum()
    excess = int(ends[-1]) - len(levels)
    width = excess.bit_length() - 1
    head = np.array([width, excess - (1 << width)]), np.array([_EXCESS_BITS, width])
    return [head, *interpolative.write(ends[:-1] - 1, int(ends[-1]) - 1)]


def _read_levels(reader: bits.Reader, count: int) -> bits.Integers:
    width = reader.read(np.full((1, *reader.columns), _EXCESS_BITS))
    last = count - 1 + (1 << width) + reader.read(width)
    return interpolative.read_gaps(reader, count - 1, last)


def _multiples(signed: Values, levels: bits.Integers) -> Values:
    """The product is exact in float64, so it is rounded once, alike on every processor."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (signed * levels).astype(np.float32)


def _magnitude_field(magnitude: float, top_level: int) -> int:
    """The nearest field that is not subnormal, and whose multiples are finite."""
    largest = np.finfo(np.float32).max / top_level
    wanted, most = np.array([magnitude, largest], np.float32).view(np.uint32)
    return min(max((int(wanted) + 0x8000) >> 16, _LEAST_NORMAL), (int(most) - 1) >> 16)


def _note_field(note: float | None) -> int:
    return 0 if note is None else min(max(round((note + 1) * _ZERO_NOTE), 0), 2 * _ZERO_NOTE - 1)


def _entries(indices: Indices, values: Values, kind: int, shared: int) -> Entries:
    if _SHARED_BITS[kind] == _MAGNITUDE_BITS:
        return Entries(indices, values)
    return Noted(indices, values, (shared >> _MAGNITUDE_BITS) / _ZERO_NOTE - 1)


def _signed(magnitudes: bits.Integers, signs: bits.Flags) -> Values:
    """Assembled from bits, so that no floating-point mode can change the result."""
    return (signs.astype(np.uint32) << 31 | magnitudes.astype(np.uint32) << 16).view(np.float32)
