"""The server's half of `flare`. See docs/reference/algorithms.md."""

import math
from collections.abc import Sequence
from statistics import fmean, median

import numpy as np
import torch
from numpy.typing import NDArray

from flare_common import codec
from flare_common.algorithms.base import Aggregator, ServerRound, WeightedUpdate
from flare_common.algorithms.baselines import sum_sparse, total_weight
from flare_common.algorithms.flare.parameters import Parameters
from flare_common.codec.payload import Noted
from flare_common.model.entries import Indices, Values
from flare_common.model.layout import Layout
from flare_common.model.selection import GROUP, group_count, largest, members
from flare_common.settings import TrainingSettings

RESCALE_EVERY = 500
LARGEST = 1e35
"""However absurd the updates, the residual times any stretch is a finite float32."""


class CappedDelta(Aggregator):
    """Adds the updates to the server's own residual, and sends what fits the downlink.

    Few coordinates move in a round, so those that do may go further than the mean takes them: by
    `min(5, n/c)` where c of n devices name one, times a stretch that the devices' slopes must earn.
    That gain is damped where a coordinate swings back and forth. It is never below 1, and is 1 once
    updates hold every weight, which is FedAvg.
    """

    def __init__(self, p: Parameters, layout: Layout, settings: TrainingSettings) -> None:
        super().__init__(layout, settings)
        self.p = p
        self.residual = np.zeros(layout.size, dtype=np.float32)
        """Held over the stretch and the decay, so that a change in either touches one number."""
        self.maxima = np.zeros(group_count(layout.size), dtype=np.float32)
        self.stretch = np.array([p.first_stretch], dtype=np.float64)
        self.swings = np.zeros(layout.size, dtype=np.int8)
        """The sign of each coordinate's last move, times one more than its halvings."""
        self.state = {
            name: getattr(self, name) for name in ("residual", "maxima", "stretch", "swings")
        }

    def aggregate(self, updates: Sequence[WeightedUpdate], server: ServerRound) -> bytes:
        size, budget = self.layout.size, self.settings.downlink
        assert budget is not None
        count = codec.capacity(size, budget)
        sparsity = size / max(1, median(len(update.entries) for update in updates))
        most = min(self.p.most_stretch, max(1, sparsity * self.p.unstretched_share))
        self.stretch[0] = stretch = self._earned_stretch(updates, server.k, count, most)
        scale = stretch * self._decay(server.k)
        sums, total = sum_sparse(updates), total_weight(updates)
        lone = np.minimum(self.p.lone_gain, total / sums.senders)
        gain = np.maximum(1, stretch * lone * 0.5 ** self._halvings(sums.indices))
        self._add(sums.indices, sums.values / total * gain / scale)

        indices, values = largest(torch.from_numpy(self.residual), self.maxima, count)
        stretched_share = max(0, 1 - min(1, self.p.safe_stretch / most) / stretch)
        values *= np.float32(scale)
        delta, sent = codec.encode_within(
            indices, values, size, budget, note=stretched_share or None
        )
        assert sent.indices is not None
        self._add(sent.indices, -sent.values / scale)
        turned = self._note_swings(sent.indices, np.sign(sent.values))
        # Where devices disagree, their slopes are too noisy to show that the fleet is swinging.
        self.stretch *= self._response(-self.p.turn_cost * stretched_share * turned**2, server.k)
        return delta

    def _earned_stretch(
        self, updates: Sequence[WeightedUpdate], round: int, count: int, most: float
    ) -> float:
        """Longer if the devices find that the last delta fell short, and shorter if not."""
        p, stretch = self.p, float(self.stretch[0])
        if self.settings.protects_examples:  # Any gain would magnify the noise, which hides slopes.
            return 1 / p.lone_gain
        slopes = [(u.entries.note, u.weight) for u in updates if isinstance(u.entries, Noted)]
        slope = fmean(*zip(*slopes, strict=True)) if slopes else 0
        # The stretch that is best for one round is too short for a run.
        over = p.fleet_overshoot / math.sqrt(len(updates)), p.entry_overshoot / math.sqrt(count)
        if not slopes:
            most = min(most, max(stretch, p.first_stretch))
        stretch *= self._response(slope + min(over), round)
        return float(np.clip(stretch, 1 / p.lone_gain, most))

    def _response(self, slope: float, round: int) -> float:
        """A steep slope does not say how far off the stretch is, so asinh tempers it."""
        rate = max(self.p.least_response, self.p.first_response / math.sqrt(round))
        return math.exp(math.asinh(rate * slope))

    def _halvings(self, indices: Indices) -> NDArray[np.int8]:
        return np.asarray(np.maximum(np.abs(self.swings[indices]) - 1, 0))

    def _note_swings(self, indices: Indices, signs: Values) -> float:
        """Halve the gain where a move turns back, and double it again where one goes on.

        Returns the share of the moves by which those that turn back outnumber those that go on.
        """
        agreement = np.sign(self.swings[indices]) * signs
        halvings = np.clip(self._halvings(indices) - agreement, 0, self.p.most_halvings)
        self.swings[indices] = signs * (halvings + 1)
        return max(0, -float(agreement.sum())) / max(1, len(indices))

    def _decay(self, round: int) -> float:
        if not (since := round % RESCALE_EVERY):
            for values in (self.residual, self.maxima):
                values *= self.p.server_decay**RESCALE_EVERY
        return self.p.server_decay**since

    def _add(self, indices: Indices, values: NDArray[np.floating]) -> None:
        self.residual[indices] = np.clip(self.residual[indices] + values, -LARGEST, LARGEST)
        groups = np.unique(indices // GROUP)
        rows = torch.from_numpy(members(torch.from_numpy(self.residual), groups))
        self.maxima[groups] = rows.abs_().amax(1).numpy()
