"""What a device sends under `flare`. See docs/reference/algorithms.md."""

from statistics import median

import numpy as np
import torch

from flare_common import codec
from flare_common.algorithms.base import LocalRound
from flare_common.algorithms.compressors import ErrorCorrection
from flare_common.algorithms.flare.guides import DECAY
from flare_common.algorithms.flare.scales import entries_worth_sending, sample
from flare_common.model.entries import Entries, Indices, Values
from flare_common.model.layout import Layout
from flare_common.model.selection import (
    GROUP,
    add_difference,
    chunks,
    group_count,
    group_maxima,
    largest,
)

FLUSH_EVERY = 64
NEGLIGIBLE = 1e-30
QUIET = 0.3
"""A group weighs at most 1 over this."""


class SignsInBudget(ErrorCorrection):
    """The whole model's weightiest entries that fit the uplink, as signs with one magnitude."""

    decay = DECAY

    @property
    def limit(self) -> int:
        assert self.settings.uplink is not None
        return self.settings.uplink

    def accumulate_and_select(self, local: LocalRound, keep: float) -> tuple[bytes, Entries]:
        if local.k % FLUSH_EVERY < local.rounds_since:
            # Decay ends in subnormal numbers, which some processors are very slow with.
            for chunk in chunks(local.a):
                local.a[chunk] = local.a[chunk].hardshrink(NEGLIGIBLE)
        size = self.layout.size
        count = entries_worth_sending(size, self.limit)
        if local.squares:
            add_difference(local.a, keep, local.w, local.g)
            ranked = steepest(local, count)
        else:
            sums = local.w.new_empty(group_count(size))
            maxima = add_difference(local.a, keep, local.w, local.g, sums)
            ranked = largest(local.a, maxima, count, spread(sums.cpu().numpy(), self.layout))
        return codec.encode_signs(*ranked, size, self.limit, slope=local.slope)


def spread(sums: Values, layout: Layout) -> Values:
    """A weight for each group: about 1 over its sum of magnitudes, relative to its tensor's usual.

    Neighbours mostly feed one unit, so they do the same thing. Without this the budget goes to a
    few busy units, and overshoots there.
    """
    counts = np.diff((layout.ends + GROUP // 2) // GROUP, prepend=0)
    counts[-1] += len(sums) - counts.sum()
    counts = counts[counts > 0]
    starts = np.cumsum(counts) - counts
    squares = np.square(sums / max(sums.max(), NEGLIGIBLE))
    # Groups that training has never touched, as in an embedding, say nothing of what is usual.
    touched = np.add.reduceat(sums > 0, starts, dtype=np.float32)
    usual = np.add.reduceat(squares, starts) / np.maximum(touched, 1) + NEGLIGIBLE
    return np.asarray(1 / np.sqrt(squares / np.repeat(usual, counts) + QUIET**2), np.float32)


def steepest(local: LocalRound, count: int) -> tuple[Indices, Values]:
    """Ranks by `|a|` times the root of the gradient's RMS.

    An adaptive optimiser moves a weight that hardly matters as far as one that does.
    """
    merits = local.w
    usual = median(float(sample(squares).mean()) for squares in local.squares.values()) ** 0.25
    for at, span in enumerate(local.layout.spans):
        a, merit = local.a[span], merits[span]
        if (squares := local.squares.get(at)) is None:
            torch.mul(a, usual, out=merit)
            continue
        for chunk in chunks(a):
            merit[chunk].copy_(squares[chunk]).sqrt_().sqrt_().mul_(a[chunk])
    indices, _ = largest(merits, group_maxima(merits), count)
    return indices, local.a[torch.from_numpy(indices).to(local.a.device)].cpu().numpy()
