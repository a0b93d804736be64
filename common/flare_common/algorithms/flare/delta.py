"""The server's half of `flare`. See docs/reference/algorithms.md."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from flare_common import codec
from flare_common.algorithms.base import Aggregator, ServerRound, WeightedUpdate
from flare_common.algorithms.baselines import sum_sparse, total_weight
from flare_common.algorithms.flare.parameters import Parameters
from flare_common.codec.payload import Sloped
from flare_common.model.entries import Indices, Values
from flare_common.model.layout import Layout
from flare_common.model.selection import GROUP, group_count, largest, members
from flare_common.settings import TrainingSettings

RESCALE_EVERY = 500


class CappedDelta(Aggregator):
    """Adds the updates to the server's own residual, and sends what fits the downlink.

    Sparse updates rarely overlap, so a plain mean would shrink each of n updates n-fold. A
    coordinate that c of them name gets `min(5, n/c)` times the mean. Few coordinates move in a
    round, so those that do take a longer stride, and one that then swings back is damped.
    """

    def __init__(self, p: Parameters, layout: Layout, settings: TrainingSettings) -> None:
        super().__init__(layout, settings)
        self.p = p
        self.residual = np.zeros(layout.size, dtype=np.float32)
        """Held over `scale`, so that decay touches one number."""
        self.maxima = np.zeros(group_count(layout.size), dtype=np.float32)
        self.swings = np.zeros(layout.size, dtype=np.int8)
        """The sign of each coordinate's last move, times one more than its halvings."""
        self.stretch = np.array([p.first_stretch])
        self.state = {
            name: getattr(self, name) for name in ("residual", "maxima", "swings", "stretch")
        }

    def aggregate(self, updates: Sequence[WeightedUpdate], server: ServerRound) -> bytes:
        p, scale = self.p, self._decay(server.k)
        sums, total = sum_sparse(updates), total_weight(updates)
        gain = np.minimum(p.lone_gain, total / sums.senders) * 0.5 ** self._halvings(sums.indices)
        self._add(sums.indices, sums.values / total * gain / scale)

        size, budget = self.layout.size, self.settings.downlink
        assert budget is not None
        count = p.entries_worth_sending(size, budget, p.delta_multiple)
        indices, values = largest(torch.from_numpy(self.residual), self.maxima, count)
        longest = p.ceiling(server.k) * p.weight_scale(server.g)
        stretch = self._stretch_for(updates, server.k, count)
        delta, sent = codec.encode_signs(
            indices, values, size, budget, lambda mean: min(stretch * mean * scale, longest)
        )
        if sent.indices is not None and len(sent):
            signs, mean = np.sign(sent.values), np.abs(values[: len(sent)]).mean()
            self._add(sent.indices, -signs * mean)
            self._note_swings(sent.indices, signs)
            # Past the ceiling, more stretch would only have to be unlearnt later.
            self.stretch[0] = min(stretch, longest / (float(mean) * scale))
        return delta

    def _stretch_for(self, updates: Sequence[WeightedUpdate], round: int, count: int) -> float:
        """Longer if the devices find that the last delta fell short, and shorter if not."""
        p, stretch = self.p, float(self.stretch[0])
        slopes = [(u.entries.slope, u.weight) for u in updates if isinstance(u.entries, Sloped)]
        if slopes:
            values, weights = zip(*slopes, strict=True)
            # The best stride goes a little too far.
            over = p.fleet_overshoot / math.sqrt(len(updates)), p.entry_overshoot / math.sqrt(count)
            error = np.average(values, weights=weights) + min(over)
            response = max(p.least_response, p.first_response / math.sqrt(round))
            stretch *= min(math.exp(response * error), p.fastest_growth)
        return min(max(stretch, 1.0), p.most_stretch)

    def _decay(self, round: int) -> float:
        if not (since := round % RESCALE_EVERY):
            for values in (self.residual, self.maxima):
                values *= self.p.server_decay**RESCALE_EVERY
        return self.p.server_decay**since

    def _halvings(self, indices: Indices) -> NDArray[np.int8]:
        halvings: NDArray[np.int8] = np.maximum(np.abs(self.swings[indices]) - 1, 0)
        return halvings

    def _note_swings(self, indices: Indices, signs: Values) -> None:
        """Halve the gain where a move turns, and double it where it goes on."""
        agreement = np.sign(self.swings[indices]) * signs
        halvings = np.clip(self._halvings(indices) - agreement, 0, self.p.most_halvings)
        self.swings[indices] = signs * (halvings + 1)

    def _add(self, indices: Indices, values: NDArray[np.floating]) -> None:
        self.residual[indices] += values
        groups = np.unique(indices // GROUP)
        rows = torch.from_numpy(members(torch.from_numpy(self.residual), groups))
        self.maxima[groups] = rows.abs_().amax(1).numpy()
