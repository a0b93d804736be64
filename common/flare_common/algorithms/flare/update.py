"""What a device sends under `flare`. See docs/reference/algorithms.md."""

from statistics import median

import numpy as np
import torch
from torch import Tensor

from flare_common import codec
from flare_common.algorithms.base import Candidates, LocalRound, Notes
from flare_common.algorithms.baselines import ErrorCorrection, add
from flare_common.algorithms.flare.guides import first_loss
from flare_common.algorithms.flare.parameters import Parameters
from flare_common.codec.payload import Noted
from flare_common.model import selection
from flare_common.model.entries import Entries, Values
from flare_common.model.layout import Layout
from flare_common.model.selection import GROUP, add_difference, chunks
from flare_common.settings import USUAL_STEPS, TrainingSettings

FLUSH_EVERY = 64
NEGLIGIBLE = 1e-30
SAMPLES = 2048


class WithinBudget(ErrorCorrection):
    """The whole model's weightiest entries that fit the uplink, in as much detail as fits."""

    def __init__(self, p: Parameters, layout: Layout, settings: TrainingSettings) -> None:
        super().__init__(layout, settings)
        self.p, self.decay = p, p.device_decay

    @property
    def limit(self) -> int:
        assert self.settings.uplink is not None
        return self.settings.uplink

    def age(self, local: LocalRound, notes: Notes) -> float:
        """Many steps renew more of the residual. Kept as long, it would fit this device alone."""
        usual_rounds = min(self.p.most_ageing, notes.get("steps", 0) / USUAL_STEPS)
        return local.rounds_since + max(0.0, usual_rounds - 1)

    def accumulate(self, local: LocalRound, notes: Notes) -> Candidates:
        if local.k % FLUSH_EVERY < local.rounds_since:
            # Decay ends in subnormal numbers, which some processors are very slow with.
            for chunk in chunks(local.a):
                local.a[chunk] = local.a[chunk].hardshrink(NEGLIGIBLE)
        if squares := notes.get("squares"):
            super().accumulate(local, notes)
            return steepest(local, squares)
        sums = local.w.new_empty(selection.group_count(self.layout.size))
        maxima = add_difference(
            local.a, self.kept(local, notes), local.w, local.g, sums, reset=True
        )
        weights = spread(sums.cpu().numpy(), self.layout, self.p.quiet)
        return Candidates(local.a, maxima, weights, w_is_g=True)

    def sparsify(self, local: LocalRound, candidates: Candidates, notes: Notes) -> bytes:
        size, (merits, maxima, weights, _) = self.layout.size, candidates
        count = codec.capacity(size, self.limit)
        best, _ = selection.largest(merits, maxima, count, weights)
        a = local.a[torch.from_numpy(best).to(local.a.device)].cpu().numpy()
        note = verdict(local, notes, self.p.fitted)
        payload, sent = codec.encode_within(best, a, size, self.limit, note=note)
        add(local.a, sent, -1)
        return payload

    def see_delta(self, a: Tensor, delta: Entries) -> None:
        """Gives way where the fleet has moved against the residual.

        That part is mostly this device's own bias, and sending it would only undo the move. A
        stretched delta, which has a note, may well have gone too far, and overrules nobody.
        """
        if delta.indices is not None and not isinstance(delta, Noted):
            held = a[torch.from_numpy(delta.indices).to(a.device)].cpu().numpy()
            against = np.sign(held) * delta.values < 0
            add(a, Entries(delta.indices[against], self.p.overruled * held[against]), -1)


def verdict(local: LocalRound, notes: Notes, fitted: float) -> float | None:
    """The slope. Once the data is fitted, less the share of the loss that the stretch has added.

    Until then a rise here is mostly a fall on other devices, which says nothing of the stretch.
    """
    if (loss := notes.get("start_loss", 0)) > 0:
        unfitted = loss / (fitted * (float(first_loss(local, loss)) or loss))
        if (rise := notes.get("rise", 0)) > 0:
            return float(max(-1, notes["slope"] - rise / loss / (1 + unfitted)))
    return notes.get("slope")


def spread(sums: Values, layout: Layout, quiet: float) -> Values:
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
    return np.asarray(1 / np.sqrt(squares / np.repeat(usual, counts) + quiet**2), np.float32)


def steepest(local: LocalRound, moments: dict[int, Tensor]) -> Candidates:
    """Ranks by `|a|` times the root of the gradient's RMS.

    An adaptive optimiser moves a weight that hardly matters as far as one that does.
    """
    merits = local.w
    usual = median(float(v[:: len(v) // SAMPLES | 1].mean()) for v in moments.values()) ** 0.25
    for at, span in enumerate(local.layout.spans):
        a, merit = local.a[span], merits[span]
        if (squares := moments.get(at)) is None:
            torch.mul(a, usual, out=merit)
            continue
        for chunk in chunks(a):
            torch.sqrt(squares[chunk].to(merit), out=merit[chunk]).sqrt_().mul_(a[chunk])
    return Candidates(merits, selection.group_maxima(merits))
