"""The payload's header and its three forms of value: dense, floats and signs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from flare_common.codec import bits, interpolative
from flare_common.codec.budget import longest_prefix, scattered_count
from flare_common.model.entries import Entries, Indices, Values

MAX_SIZE = 1 << (bits.MAX_WIDTH + 1)

_DENSE, _FLOATS, _SIGNS, _SIGNS_AND_SLOPE = 1, 2, 3, 4
_KIND_BITS = 3
_COUNT_ORDER = 6
_HEADER_BYTES = 9  # enough for the kind and a count of MAX_SIZE
_MAGNITUDE_BITS = 15  # a bfloat16 without its sign
_INFINITY = 0x7F80
_SLOPE_BITS = 7
_LEVEL = 1 << (_SLOPE_BITS - 1)
_SHARED_BITS = {_SIGNS: _MAGNITUDE_BITS, _SIGNS_AND_SLOPE: _MAGNITUDE_BITS + _SLOPE_BITS}
# How many times more entries than scattered ones clustering is allowed to fit in.
_CLUSTERING = 3

_CUT_SHORT = "The payload is cut short."
_TRAILING = "The payload has data after its last entry."
_NOT_FINITE = "The payload holds a NaN or an infinite value."


class PayloadError(ValueError):
    """These bytes, or these entries, are not a valid payload for a model of this size."""


@dataclass(frozen=True)
class Sloped(Entries):
    """An update that says how the loss still falls along the last delta: from -1, a rise, to 1."""

    slope: float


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


def encode_signs(
    indices: Indices,
    values: Values,
    size: int,
    budget: int,
    magnitude_for: Callable[[float], float] = float,
    slope: float | None = None,
) -> tuple[bytes, Entries]:
    """Encode as many leading candidates as fit `budget` bytes, as signs and their mean magnitude.

    Candidates come best first. Returns the payload and the entries that it decodes to.
    `magnitude_for` may put another magnitude in the mean's place.
    """
    room, kind = 8 * budget, _SIGNS if slope is None else _SIGNS_AND_SLOPE
    limit = min(len(indices), room)
    if limit < 1:
        return b"", _nothing()
    # The sign rides in the lowest bit: a sort is several times faster than an argsort.
    keys = np.left_shift(indices[:limit], 1, dtype=np.int64)
    keys |= values[:limit] < 0

    def cost(count: int) -> int:
        chosen = keys[:count] >> 1
        chosen.sort()
        fixed = _header_length(count) + _SHARED_BITS[kind]
        return fixed + count + interpolative.length(chosen, size)

    # Past two thirds of the model, more entries take fewer bits: all may fit where fewer do not.
    guess = limit if 3 * limit > 2 * size else scattered_count(room, size)
    if not (count := longest_prefix(cost, room, limit, guess)):
        return b"", _nothing()
    keys = np.sort(keys[:count])
    chosen, signs = keys >> 1, keys & 1
    mean = np.abs(values[:count]).sum(dtype=np.float64) / count
    magnitude = _magnitude_field(magnitude_for(mean))
    shared = magnitude | _slope_field(slope) << _MAGNITUDE_BITS
    runs: list[bits.Run] = [
        (np.array([shared]), np.array([_SHARED_BITS[kind]])),
        (signs, np.ones(count, np.bool_)),
    ]
    sent = _entries(chosen, _signed(np.array([magnitude]), signs), kind, shared)
    return _pack(kind, runs, chosen, size), sent


def signs_capacity(size: int, budget: int) -> int:
    """How many candidates are worth offering to `encode_signs`."""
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
        shared = reader.read(np.full((len(payloads), 1), _SHARED_BITS[kind]))
        magnitudes = shared & (1 << _MAGNITUDE_BITS) - 1
        fields = shared.ravel().tolist()
        signed = _signed(magnitudes, reader.read(np.ones((len(payloads), count), np.bool_)))
        usable = ((magnitudes > 0) & (magnitudes < _INFINITY)).ravel().tolist()
    indices = interpolative.read(reader, count, size)

    results: list[Entries | PayloadError] = []
    for row, unread in enumerate(reader.unread.ravel().tolist()):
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
                raise PayloadError("The payload's magnitude is zero, infinite or NaN.")
        except PayloadError as error:
            results.append(error.with_traceback(None))
    return results


def _floats(payload: bytes, start: int, count: int) -> Values:
    if excess := len(payload) - start - 4 * count:
        raise PayloadError(_TRAILING if excess > 0 else _CUT_SHORT)
    values = np.frombuffer(payload, "<f4", offset=start).astype(np.float32)
    if not np.isfinite(values).all():
        raise PayloadError(_NOT_FINITE)
    return values


def _magnitude_field(magnitude: float) -> int:
    """The nearest magnitude field that is neither zero nor infinite."""
    single = np.float32(magnitude)
    if not np.isfinite(single):
        raise PayloadError(_NOT_FINITE)
    return min(max((int(single.view(np.uint32)) + 0x8000) >> 16, 1), _INFINITY - 1)


def _slope_field(slope: float | None) -> int:
    return 0 if slope is None else min(max(round((slope + 1) * _LEVEL), 0), 2 * _LEVEL - 1)


def _entries(indices: Indices, values: Values, kind: int, shared: int) -> Entries:
    slope = (shared >> _MAGNITUDE_BITS) / _LEVEL - 1
    return Entries(indices, values) if kind == _SIGNS else Sloped(indices, values, slope)


def _signed(magnitudes: bits.Integers, signs: bits.Integers) -> Values:
    """Assembled from bits, so that no floating-point mode can change the result."""
    return (signs.astype(np.uint32) << 31 | magnitudes.astype(np.uint32) << 16).view(np.float32)
