"""Spreading what is left of a run's ε over the draws still to come, and steering an estimate."""

import math
from dataclasses import dataclass

from flare_common.privacy.accounting import Draws, Mechanism, cost_of, epsilon_of, least_noise

SLACK_STEPS = 4
"""A mechanism is kept while its noise is within so many steps, or 2%, of the least that fits."""
SPENT_NOISE = 4.0
"""A budget is spent once it needs this many times the noise that an even spread would have."""
FASTEST, JITTER = 0.5, 0.05
"""How far an estimate's logarithm may move in a draw: at most, and through noise alone."""
RANGE = 1e-12, 1e12


@dataclass(frozen=True)
class Budget:
    """A run's guarantee, and what has been drawn under it."""

    epsilon: float
    delta: float
    draws: Draws

    @property
    def spent(self) -> float:
        return epsilon_of(cost_of(self.draws), self.delta)

    def allows(self, mechanism: Mechanism, draws: float) -> bool:
        total = cost_of(self.draws) + draws * cost_of({mechanism.key: 1})
        return epsilon_of(total, self.delta) <= self.epsilon

    def whole_noise(self, draws: float) -> Mechanism | None:
        """What so many draws would need without sampling, if nothing were spent."""
        return least_noise(0, draws, cost_of({}), self.epsilon, self.delta)

    def mechanism(self, rate_step: int, left: float, last: Mechanism | None) -> Mechanism | None:
        """The one for `left` more draws at this rate. None if too little is left to learn with."""
        if last and last.rate_step == rate_step and self.allows(last, left):
            quieter = last._replace(noise_step=last.noise_step - SLACK_STEPS)
            if quieter.noise_step < 0 or not self.allows(quieter, left):
                return last
        spent, even = cost_of(self.draws), self.whole_noise(sum(self.draws.values()) + left)
        now = least_noise(0, left, spent, self.epsilon, self.delta)
        if not (even and now) or now.noise > SPENT_NOISE * even.noise:
            return None
        return least_noise(rate_step, left, spent, self.epsilon, self.delta)


def steered(estimate: float, excess: float, spread: float) -> float:
    """Follow a quantile (Andrew et al., arXiv 1905.03871), as fast as the noise allows.

    `excess` is a noised mean, from −1 to 1, of votes on whether the estimate is too low. `spread`
    is its standard deviation.
    """
    move = excess * FASTEST * JITTER / max(JITTER, FASTEST * spread)
    moved = estimate * math.exp(min(max(move, -FASTEST), FASTEST))
    return min(max(moved, RANGE[0]), RANGE[1])
