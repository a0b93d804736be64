"""What a device asks of whatever trains its model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from flare_common.algorithms.base import Guide
from flare_common.learning.evaluation import Totals
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings


class SittingOut(Exception):
    """The device takes no part this time, which is no error. The text says why."""


class DivergedError(Exception):
    """The loss or the weights stopped being finite."""


class Trained(NamedTuple):
    """What a learner says of a round's steps."""

    loss: float
    """Their mean."""
    examples: int
    """How many the device has."""
    metrics: dict[str, float]
    """What a Flower app returned."""


class Learner(Protocol):
    """Each method starts from the model as `weights` holds it."""

    weights: Weights

    def train(self, round: int, settings: TrainingSettings, guides: Sequence[Guide]) -> Trained:
        """Take a round's steps."""

    def calibrate(self, round: int, settings: TrainingSettings) -> dict[str, Tensor]:
        """The buffers that this device's data changes."""

    def validate(self, round: int, settings: TrainingSettings) -> Totals: ...
