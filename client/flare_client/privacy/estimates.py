"""What a private device has found out about its own data, all of it through noise."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from flare_common.privacy.budget import steered

SETTLING_STEPS = 40
SIGNIFICANT = 5.0
"""Standard deviations."""
COUNT_DRIFT = 0.01
"""How much the number of examples is taken to change in a round."""


class Tallies(NamedTuple):
    """An example adds from −1 to 1 to each. The first two are 0 if the estimates are right."""

    norm: float
    reach: float
    sound: float
    """The examples that have a gradient, less those that fail."""


@dataclass
class Estimates:
    """They are saved with the device's state."""

    examples: float = 0.0
    variance: float = math.inf
    """Of `examples`."""
    steps: int = 0
    norm: float = 2.0
    """The median of the examples' gradients."""
    highest_norm: float = 0.0
    reach: float = 0.1
    """The median of loss over gradient norm: how far the weights must move to matter."""
    highest_reach: float = 0.0
    """While the estimates settled. A model that is going astray has an ever longer one."""

    @property
    def scale(self) -> float:
        """For the clip. One that fell with the median would magnify what is learnt already."""
        return max(self.norm, self.highest_norm)

    @property
    def safe_reach(self) -> float:
        return self.reach if self.steps < SETTLING_STEPS else min(self.reach, self.highest_reach)

    @property
    def usable_count(self) -> float:
        """Never so near zero that dividing by it would blow the noise up."""
        return max(self.examples, math.sqrt(self.variance), 1)

    def tally(self, norms: Tensor, losses: Tensor, failed: int) -> Tallies:
        larger = float((norms - self.norm).sign().sum())
        further = float((losses.abs() - self.reach * norms).sign().sum())
        return Tallies(larger, further, len(norms) - failed)

    def see_step(self, noised: Tallies, spread: float, batch: float) -> None:
        self.steps += 1
        before, self.norm = self.norm, steered(self.norm, noised.norm / batch, spread / batch)
        self.reach = steered(self.reach, noised.reach / batch, spread / batch)
        if self.steps <= SETTLING_STEPS:
            self.highest_reach = max(self.highest_reach, self.reach)
        # The first guess is no peak, however long the estimate takes to come down from it.
        if self.norm > before and self.steps > SETTLING_STEPS / 2:
            self.highest_norm = max(self.highest_norm, self.norm)

    def see_count(self, count: float, variance: float) -> None:
        """Weigh a noised count against the earlier ones, which a far one replaces."""
        before = self.variance + (COUNT_DRIFT * self.examples) ** 2
        far = abs(count - self.examples) > SIGNIFICANT * math.sqrt(before + variance)
        if far or before == math.inf:
            self.examples, self.variance = count, variance
        else:
            weight = before / (before + variance)
            self.examples += weight * (count - self.examples)
            self.variance = weight * variance
