"""What a device sends, and what it keeps."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from flare_common import codec
from flare_common.algorithms.base import Compressor, LocalRound
from flare_common.model.entries import Entries, Values
from flare_common.model.layout import Layout
from flare_common.model.selection import add_difference, largest_within


def add(a: Tensor, entries: Entries, sign: int = 1) -> None:
    values = torch.from_numpy(sign * entries.values).to(a.device)
    if entries.indices is None:
        a += values
    else:
        a.index_add_(0, torch.from_numpy(entries.indices).to(a.device), values)


def counts_per_tensor(layout: Layout, density: float | None) -> list[int]:
    assert density is not None
    return [min(spec.size, round(density * spec.size) + 1) for spec in layout.trained]


def largest_per_tensor(
    values: Tensor, maxima: Values, layout: Layout, density: float | None
) -> Entries:
    """The `round(R·n) + 1` entries of largest magnitude from each tensor of n weights."""
    counts = counts_per_tensor(layout, density)
    found = [
        largest_within(span, values, maxima, count)
        for span, count in zip(layout.spans, counts, strict=True)
        if count
    ]
    indices, chosen = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(indices)
    return Entries(indices[order], chosen[order])


class Dense(Compressor):
    """Sends the whole change and keeps nothing."""

    keeps_residual = False

    @property
    def limit(self) -> int:
        return codec.floats_limit(self.layout.size, self.layout.size)

    def compress(self, local: LocalRound) -> bytes:
        change = (local.w - local.g).float().cpu().numpy()
        return codec.encode_floats(Entries(None, change), self.layout.size)

    def take_back(self, a: Tensor, update: Entries) -> None:
        """With no residual to return to, the round's work is dropped."""

    def catch_up(self, a: Tensor, update: Entries) -> None:
        """There is no residual to correct."""


class ErrorCorrection(Compressor):
    """Adds the change to the residual, and sends a part of that."""

    decay = 1.0

    def compress(self, local: LocalRound) -> bytes:
        keep = self.decay**local.rounds_since - local.lent
        payload, sent = self.accumulate_and_select(local, keep)
        add(local.a, sent, -1)
        return payload

    @abstractmethod
    def accumulate_and_select(self, local: LocalRound, keep: float) -> tuple[bytes, Entries]:
        """`a = keep · a + (w − g)`. Returns the update, and what the server will decode it to."""

    def take_back(self, a: Tensor, update: Entries) -> None:
        add(a, update)

    def catch_up(self, a: Tensor, update: Entries) -> None:
        # The update may have held the saved values or later ones, so zero is the safe guess.
        a[slice(None) if update.indices is None else torch.from_numpy(update.indices)] = 0


class AtDensity(Compressor):
    @property
    def limit(self) -> int:
        count = sum(counts_per_tensor(self.layout, self.settings.density))
        return codec.floats_limit(count, self.layout.size)

    def encode_largest(self, values: Tensor, maxima: Values) -> tuple[bytes, Entries]:
        sent = largest_per_tensor(values, maxima, self.layout, self.settings.density)
        return codec.encode_floats(sent, self.layout.size), sent


class TopPerTensor(AtDensity, ErrorCorrection):
    """The paper's update: each tensor's largest entries, as float32."""

    def accumulate_and_select(self, local: LocalRound, keep: float) -> tuple[bytes, Entries]:
        return self.encode_largest(local.a, add_difference(local.a, keep, local.w, local.g))


class EstimateCorrection(AtDensity):
    """Sends the largest of `change − h` and adds that to `h`, which is held as the residual.

    Richtárik et al., EF21, arXiv 2106.05203.
    """

    def compress(self, local: LocalRound) -> bytes:
        surprise = local.a.clone()
        maxima = add_difference(surprise, -1, local.w, local.g)
        payload, sent = self.encode_largest(surprise, maxima)
        add(local.a, sent)
        return payload

    def take_back(self, a: Tensor, update: Entries) -> None:
        add(a, update, -1)

    def catch_up(self, a: Tensor, update: Entries) -> None:
        add(a, update)
