"""How much detail fits in a number of bits."""

import math
from collections.abc import Callable

# Each trial reads every candidate, so the search stops with this share of its room unused.
_TOLERANCE = 1 / 100
# The cost of a prefix wobbles by a few bits, which would swamp a slope taken over fewer entries.
_SLOPE_BASE = 16
# Cost grows like a power of the count, a little below 1: denser indices are cheaper.
_FIRST_EXPONENT = 0.85
_TRIALS_BEFORE_BISECTING = 10
_BITS_FOR_ALL = 5  # About what an entry costs when nearly all are sent.


def scattered_count(room: int, size: int) -> int:
    """Roughly how many signs fit when their indices do not cluster at all."""
    count = room / 8
    for _ in range(3):
        count = room / (math.log2(max(size / count, 1)) + 2.6)
    return math.ceil(count)


def most_that_fits(
    cost: Callable[[int], int], room: int, limit: int, size: int, offered: int
) -> int:
    """An effort up to `limit` whose cost fits `room`, as near to it as a secant search comes."""
    guess = scattered_count(room, size)
    if guess > offered:
        guess = max(offered, room - (_BITS_FOR_ALL - 1) * offered)
    fits, too_many = 0, limit + 1
    count, last_count, last_bits = guess, 0, 0
    exponent = _FIRST_EXPONENT
    trials = 0
    while too_many - fits > 1:
        count = min(max(count, fits + 1), too_many - 1)
        bits = cost(count)
        if bits > room:
            too_many = count
        elif room - bits > room * _TOLERANCE:
            fits = count
        else:
            return count
        if trials and abs(count - last_count) >= _SLOPE_BASE:
            exponent = max(math.log(bits / last_bits) / math.log(count / last_count), 0.1)
        last_count, last_bits = count, bits
        trials += 1
        if trials < _TRIALS_BEFORE_BISECTING:
            count = int(count * (room * (1 - _TOLERANCE / 2) / bits) ** (1 / exponent))
        else:
            count = (fits + too_many) // 2
    return fits
