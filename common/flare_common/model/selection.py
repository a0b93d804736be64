"""The largest magnitudes of a long vector, found without sorting it or copying it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flare_common.model.entries import Indices, Values

GROUP = 256
CACHE_CHUNK = 1 << 18


def chunk_size(values: Tensor) -> int:
    """Temporaries of this length stay in the processor's cache. It is a number of whole groups."""
    return CACHE_CHUNK if values.is_cpu else 256 * CACHE_CHUNK


def chunks(values: Tensor) -> Iterator[slice]:
    step = chunk_size(values)
    return (slice(start, start + step) for start in range(0, len(values), step))


def add_difference(
    a: Tensor, keep: float, w: Tensor, g: Tensor, sums: Tensor | None = None, reset: bool = False
) -> Values:
    """`a = keep · a + (w − g)`. Returns the group maxima of that, and reads memory only once.

    `sums` receives each group's sum of magnitudes. With `reset`, `w` is left equal to `g`.
    """

    def changed(scratch: Tensor, a_part: Tensor, w_part: Tensor, g_part: Tensor) -> Tensor:
        torch.sub(w_part, g_part, out=scratch)
        if reset:
            w_part.copy_(g_part)
        return torch.add(scratch, a_part, alpha=keep, out=a_part).to(w.dtype)

    return _scan(changed, (a, w, g), sums)


def group_maxima(values: Tensor) -> Values:
    """The largest magnitude in each `GROUP` neighbours."""
    return _scan(lambda scratch, part: part, (values,))


def group_count(size: int) -> int:
    return -(-size // GROUP)


def _scan(
    produce: Callable[..., Tensor], vectors: Sequence[Tensor], sums: Tensor | None = None
) -> Values:
    """Group maxima of the chunks that `produce` gives, taken while each is still in the cache."""
    widest = max(vectors, key=Tensor.element_size)
    step, groups = chunk_size(widest), group_count(len(widest))
    scratch = widest.new_empty(min(step, groups * GROUP))
    rows, maxima = scratch.view(-1, GROUP), widest.new_empty(groups)
    # Magnitudes have the same order as their bits, and integers are compared faster.
    bits = torch.int64 if widest.dtype == torch.float64 else torch.int32
    outputs = (
        x.split(step // GROUP) for x in (maxima.view(bits), maxima if sums is None else sums)
    )
    for maxima_part, sums_part, *parts in zip(
        *outputs, *(x.split(step) for x in vectors), strict=True
    ):
        if (length := parts[0].numel()) < step:
            rows = rows[: group_count(length)]
            rows[-1] = 0
            scratch = scratch[:length]
        torch.abs(produce(scratch, *parts), out=scratch)
        torch.amax(rows.view(bits), 1, out=maxima_part)
        if sums is not None:
            torch.sum(rows, 1, out=sums_part)
    return maxima.float().cpu().numpy()


def members(values: Tensor, groups: Indices) -> Values:
    """A row for each of the sorted `groups`, with zeros past the vector's end."""
    whole, spare = divmod(values.numel(), GROUP)
    rows = values.new_empty((len(groups), GROUP))
    inner = len(groups) - bool(len(groups) and groups[-1] == whole)
    where = torch.from_numpy(groups[:inner]).to(values.device)
    torch.index_select(values.as_strided((whole, GROUP), (GROUP, 1)), 0, where, out=rows[:inner])
    found: Values = rows.cpu().numpy()
    if inner < len(groups):
        found[-1, :spare], found[-1, spare:] = values[-spare:].cpu().numpy(), 0
    return found


def largest(
    values: Tensor, maxima: Values, count: int, weights: Values | None = None
) -> tuple[Indices, Values]:
    """The `count` entries of largest magnitude, largest first, leaving out zeros.

    They lie in the `count` groups with the largest maxima, so only those are read. `weights`
    multiplies the magnitudes of each group.
    """
    chosen, floor = _top(maxima if weights is None else maxima * weights, count)
    groups = np.flatnonzero(chosen)
    rows = members(values, groups)
    merits = np.abs(rows)
    if weights is not None:
        merits *= weights[groups, None]
    found = np.flatnonzero(merits >= floor if floor else merits > 0)
    best = found[_ranked(merits.ravel()[found], count)]
    return groups[best // GROUP] * GROUP + best % GROUP, rows.ravel()[best]


def largest_within(
    span: slice, values: Tensor, maxima: Values, count: int
) -> tuple[Indices, Values]:
    """`largest` for a part of the vector, which may start and end inside a group."""
    start = min(group_count(span.start) * GROUP, span.stop)
    stop = max(span.stop // GROUP * GROUP, start)
    inner, found = largest(values[start:stop], maxima[start // GROUP : stop // GROUP], count)
    edges = torch.cat([values[span.start : start], values[stop : span.stop]]).cpu().numpy()
    indices = np.r_[span.start : start, stop : span.stop, start + inner]
    found = np.concatenate([edges, found])
    best = _ranked(np.abs(found), count)
    return indices[best], found[best]


def _ranked(merits: Values, count: int) -> Indices:
    best = np.flatnonzero(_top(merits, count)[0])
    return best[np.argsort(-merits[best], kind="stable")]


def _top(merits: Values, count: int) -> tuple[NDArray[np.bool_], np.float32]:
    """A mask of the `count` largest that are not zero, and a value that none of them is below."""
    rank = len(merits) - count
    floor = np.partition(merits, rank)[rank] if rank > 0 else np.float32(0)
    chosen = merits > floor
    if floor:
        chosen[np.flatnonzero(merits == floor)[: count - np.count_nonzero(chosen)]] = True
    return chosen, floor
