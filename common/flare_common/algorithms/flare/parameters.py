"""Every number in `flare`. See docs/reference/algorithms.md."""

import math
from dataclasses import dataclass

from torch import Tensor

from flare_common import codec


@dataclass(frozen=True)
class Parameters:
    """One set serves every model. Lengths are in units of `weight_scale`, and k is the round."""

    pull: float = 0.2  # The share of the residual that the first step adds to the weights.
    device_decay: float = 0.995  # The share of a device's residual that outlasts a round.
    longest_step: float = 0.2  # The limit on the norm of rate times gradient.
    spread: bool = True  # Whether quiet groups of weights are favoured in an update.
    quiet: float = 0.3  # A quiet group weighs at most 1 over this.
    useful_share: float = 0.03  # One magnitude fits badly when more of the model shares it.
    small_model_share: float = 0.25  # A small model may send this share instead,
    small_model_entries: int = 256  # up to this many entries.
    scale_samples: int = 2048  # How many values stand for a whole vector.

    norm_limit: float = 5.0  # As `Algorithm.norm_limit`.
    lone_gain: float = 5.0  # The most that the mean is raised where few devices name an entry.
    most_halvings: int = 4  # Of the gain, at a coordinate that keeps turning back.
    server_decay: float = 0.98  # The share of the server's residual that outlasts a round.
    delta_multiple: int = 2  # A delta may hold this many times an update's useful entries.
    first_stretch: float = 3.0  # The stretch is the stride over the mean magnitude sent.
    most_stretch: float = 16.0  # On a plateau the slope never turns, and more can saturate a model.
    fastest_growth: float = 3.5  # In a round: a slope does not say how short the stride was.
    first_response: float = 3.0  # The stretch's log moves by the slope times this over √k,
    least_response: float = 0.3  # or times this if that is more.
    fleet_overshoot: float = 0.2  # The slope is held this over √updates below zero, being noisy,
    entry_overshoot: float = 1.75  # or this over √entries if less, since each adds noise.
    least_ceiling: float = 0.02  # The longest stride in the end,
    rough_ceiling: float = 0.3  # with this added while the model is rough,
    rough_rounds: int = 50  # of which half is left after this many rounds.

    def ceiling(self, k: int) -> float:
        return self.least_ceiling + self.rough_ceiling / (1 + k / self.rough_rounds)

    def sample(self, values: Tensor) -> Tensor:
        return values[:: len(values) // self.scale_samples | 1]

    def weight_scale(self, g: Tensor) -> float:
        """1 for any usual network, and more where weights are large, as a regression's may be."""
        return max(1.0, float(self.sample(g).square().mean().sqrt()))

    def entries_worth_sending(self, size: int, budget: int, multiple: int = 1) -> int:
        small = min(size * self.small_model_share, self.small_model_entries)
        useful = max(size * self.useful_share, small)
        return min(codec.signs_capacity(size, budget), math.ceil(multiple * useful))
