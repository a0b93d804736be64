"""The parts of the paper's algorithm and its baselines: compressors, guides and aggregators."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from flare_common import codec
from flare_common.algorithms import base
from flare_common.algorithms.base import Candidates, LocalRound, Notes, ServerRound, WeightedUpdate
from flare_common.model.entries import Entries, Indices, Values
from flare_common.model.layout import Layout
from flare_common.model.selection import add_difference, chunks, largest_within
from flare_common.settings import TrainingSettings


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


class Dense(base.Compressor):
    """Sends the whole change and keeps nothing."""

    keeps_residual = False

    @property
    def limit(self) -> int:
        return codec.floats_limit(self.layout.size, self.layout.size)

    def accumulate(self, local: LocalRound, notes: Notes) -> Candidates:
        return Candidates((local.w - local.g).float(), np.empty(0, np.float32))

    def sparsify(self, local: LocalRound, candidates: Candidates, notes: Notes) -> bytes:
        return codec.encode_floats(Entries(None, candidates.values.cpu().numpy()), self.layout.size)


class ErrorCorrection(base.Compressor):
    """The paper's: adds the change to the residual, and sends each tensor's largest as float32."""

    decay, sent_sign = 1.0, -1

    @property
    def limit(self) -> int:
        count = sum(counts_per_tensor(self.layout, self.settings.density))
        return codec.floats_limit(count, self.layout.size)

    def age(self, local: LocalRound, notes: Notes) -> float:
        """How many times `a` decays in this round."""
        return local.rounds_since

    def kept(self, local: LocalRound, notes: Notes) -> float:
        """The share of `a` that stays. What a guide has lent to `w` comes back with the change."""
        return float(self.decay ** self.age(local, notes) - notes.get("lent", 0))

    def accumulate(self, local: LocalRound, notes: Notes) -> Candidates:
        maxima = add_difference(local.a, self.kept(local, notes), local.w, local.g)
        return Candidates(local.a, maxima)

    def sparsify(self, local: LocalRound, candidates: Candidates, notes: Notes) -> bytes:
        sent = largest_per_tensor(*candidates[:2], self.layout, self.settings.density)
        payload = codec.encode_floats(sent, self.layout.size)
        add(local.a, sent, self.sent_sign)
        return payload

    def take_back(self, a: Tensor, update: Entries) -> None:
        add(a, update, -self.sent_sign)

    def catch_up(self, a: Tensor, update: Entries) -> None:
        # The update may have held the saved values or later ones, so zero is the safe guess.
        a[slice(None) if update.indices is None else torch.from_numpy(update.indices)] = 0


class EstimateCorrection(ErrorCorrection):
    """Sends the largest of `change − h` and adds that to `h`, which is held as the residual.

    Richtárik et al., EF21, arXiv 2106.05203.
    """

    sent_sign = 1

    def accumulate(self, local: LocalRound, notes: Notes) -> Candidates:
        surprise = local.a.clone()
        return Candidates(surprise, add_difference(surprise, -1, local.w, local.g))

    def catch_up(self, a: Tensor, update: Entries) -> None:
        add(a, update)


def exact_median(values: Tensor) -> float:
    """The median magnitude, or the lower of the middle two."""
    magnitudes = values.abs()
    if not values.is_cpu:
        return float(magnitudes.median())
    middle = (len(values) - 1) // 2
    ordered: np.ndarray = magnitudes.numpy()
    ordered.partition(middle)  # Several times faster than torch's median.
    return float(ordered[middle])


class PaperPull(base.Guide):
    """Adds `τ_k · Σ_j m_j · |w_j − (g_j + a_j)|` to the loss of the first p steps.

    `τ_k = τ / c^k`, and `m_j` is 1 where `|a_j|` exceeds the median of `|a|` in its tensor
    (Greidi and Cohen, arXiv 2312.13795).
    """

    def __init__(self, local: LocalRound) -> None:
        super().__init__(local)
        self.tau = local.settings.tau * local.settings.tau_decay**-local.k
        self.medians: dict[int, float] = {}

    def before_step(self, step: int) -> None:
        local = self.local
        if step >= local.settings.pull_steps or not self.tau:
            return
        for tensor, span in enumerate(local.layout.spans):
            w, g, a = local.w[span], local.g[span], local.a[span]
            if len(a) and tensor not in self.medians:
                self.medians[tensor] = exact_median(a)
            gradient = local.flat_gradient(tensor)
            for chunk in chunks(a):
                mask = a[chunk].abs().gt_(self.medians[tensor])
                side = (w[chunk] - (g[chunk] + a[chunk])).sign_()
                gradient[chunk].addcmul_(side, mask, value=self.tau)


class Proximal(base.Guide):
    """Adds `μ/2 · ‖w − g‖²` to the loss (Li et al., FedProx, arXiv 1812.06127)."""

    def before_step(self, step: int) -> None:
        local = self.local
        for tensor, span in enumerate(local.layout.spans):
            local.flat_gradient(tensor).add_(local.w[span] - local.g[span], alpha=local.settings.mu)


class Clip(base.Guide):
    """Scales the gradient down to the norm of the `clip` setting."""

    personal: tuple[Tensor, ...] = ()

    def attach(self, optimizer: Optimizer, tensors: Mapping[Tensor, int]) -> None:
        if self.local.settings.clip is not None:
            stepped = (p for group in optimizer.param_groups for p in group["params"])
            self.personal += tuple(p for p in stepped if p not in tensors)

    def before_step(self, step: int) -> None:
        if self.local.settings.clip is not None:
            parameters = [*self.local.parameters, *self.personal]
            # torch 2.9 cannot take the norm of a sparse gradient.
            values = [base.stored_values(p.grad) for p in parameters if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(values)
            torch.nn.utils.clip_grads_with_norm_(parameters, self.local.settings.clip, norm)


class Sums(NamedTuple):
    """Each coordinate that updates name, their weighted sum there, and the weight of them."""

    indices: Indices
    values: NDArray[np.float64]
    senders: NDArray[np.float64]


def sum_sparse(updates: Sequence[WeightedUpdate]) -> Sums:
    lengths = [len(update.entries) for update in updates]
    named = [
        np.arange(len(update.entries)) if update.entries.indices is None else update.entries.indices
        for update in updates
    ]
    indices, slots = np.unique(np.concatenate(named), return_inverse=True)
    weights = np.repeat([update.weight for update in updates], lengths)
    values = np.concatenate([update.entries.values for update in updates]) * weights
    values *= np.repeat([update.scale for update in updates], lengths)
    sums, senders = (np.asarray(np.bincount(slots, x), np.float64) for x in (values, weights))
    return Sums(indices, sums, senders)


def total_weight(updates: Sequence[WeightedUpdate]) -> float:
    return sum(update.weight for update in updates)


class Mean(base.Aggregator):
    """The exact mean of the updates."""

    def aggregate(self, updates: Sequence[WeightedUpdate], server: ServerRound) -> bytes:
        total = total_weight(updates)
        if all(update.entries.indices is not None for update in updates):
            sums = sum_sparse(updates)
            mean = Entries(sums.indices, (sums.values / total).astype(np.float32))
            return codec.encode_floats(mean, self.layout.size)
        dense = np.zeros(self.layout.size, dtype=np.float32)
        for update in updates:
            where = slice(None) if update.entries.indices is None else update.entries.indices
            dense[where] += update.entries.values * (update.scale * update.weight / total)
        return codec.encode_floats(Entries(None, dense), self.layout.size)


class MeanOfEstimates(base.Aggregator):
    """EF21: the mean of every device's estimate, which names ever more coordinates."""

    def __init__(self, layout: Layout, settings: TrainingSettings) -> None:
        super().__init__(layout, settings)
        self.state["estimates"] = self.estimates = np.zeros(layout.size, dtype=np.float32)

    def aggregate(self, updates: Sequence[WeightedUpdate], server: ServerRound) -> bytes:
        sums = sum_sparse(updates)
        self.estimates[sums.indices] += sums.values
        named = np.flatnonzero(self.estimates)
        mean = Entries(named, self.estimates[named] / np.float32(server.fleet))
        return codec.encode_floats(mean, self.layout.size)
