"""`privacy_unit=device`: one noised mean in place of a round's updates.

McMahan et al., arXiv 1710.06963. The noise reaches every coordinate before the server selects any.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from flare_common.errors import FlareError
from flare_common.learning.randomness import fresh_secret
from flare_common.model.entries import Entries
from flare_common.privacy.accounting import Mechanism
from flare_common.privacy.budget import Budget, steered
from flare_common.privacy.noise import NoisySum, secret_generator, tally_spread
from flare_server.aggregation.influence import Contribution

FIRST_CLIP = 0.1


class NoisedMean(NamedTuple):
    """And the clip for the next round, which follows the median norm."""

    entries: Entries
    clip: float


def mechanism_for(budget: Budget, rounds_left: int) -> Mechanism:
    """Every device is taken to be in every round, since who was asked is no secret."""
    last = Mechanism.of([*budget.draws][-1]) if budget.draws else None
    if not (mechanism := budget.mechanism(0, rounds_left, last)):
        raise FlareError(
            f"This run has spent an ε of {budget.spent:.3g}, which leaves too little for more "
            "rounds. Raise --epsilon."
        )
    return mechanism


def noised_mean(sent: Sequence[Contribution], size: int, clip: float, noise: float) -> NoisedMean:
    """Each device counts once, however many examples it has."""
    exact = np.zeros(size)
    for update in sent:
        assert update.entries is not None
        where = slice(None) if update.entries.indices is None else update.entries.indices
        exact[where] += update.entries.values * (clip / max(update.norm, clip))
    total = NoisySum([torch.Size([size])], 1, clip)
    total.add_clipped([torch.from_numpy(exact).float()])
    total.tallies[0] = sum(1 if update.norm > clip else -1 for update in sent)
    (noised,), (over,) = total.release(noise, secret_generator(fresh_secret()))
    count = len(sent)
    moved = steered(clip, over / count, tally_spread(noise, 1) / count)
    return NoisedMean(Entries(None, (noised / count).numpy()), moved)
