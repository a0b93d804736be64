"""What a device asks of whatever trains its model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from flare_common.algorithms.base import Guide
from flare_common.learning.figures import Scores
from flare_common.model.weights import Weights
from flare_common.protocol.clues import read_start_loss
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings


class SittingOut(Exception):
    """The device takes no part this time, which is no error. The text says why."""


class DivergedError(Exception):
    """The loss or the weights stopped being finite."""


class Trained(NamedTuple):
    """The steps' mean loss, how many examples the device has, and a Flower app's own metrics."""

    loss: float
    examples: int
    metrics: dict[str, float]
    noised: bool = False
    """Privacy noise may have been added after the guides saw the gradients."""
    clues: tuple[int, int] = (0, 0)
    """The wire's `start_loss` and `data_scale`."""
    private: bool = False
    """The guides saw gradients with privacy noise, which the loss must not get round."""

    @property
    def start_loss(self) -> float:
        """The first step's, or the mean where that is not told. 0 if it must not be used."""
        return 0.0 if self.private else read_start_loss(self.clues[0], self.loss)


class Learner(Protocol):
    """Each method starts from the model as `weights` holds it."""

    weights: Weights
    task_digest: str = ""
    protects_examples: bool = False

    def state(self) -> dict[str, Any]:
        """What to save with the device's state: tensors and plain values, in lists and dicts."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take up what `state` gave, or any part of it."""

    def hear(self, job: wire.Train) -> bool:
        """Take in a job's privacy terms. False if it must first be told what it has spent."""
        return True

    def declare(self, update: wire.Update, settings: TrainingSettings) -> None:
        """Add what it has spent in privacy."""
        return

    def train(self, round: int, settings: TrainingSettings, guides: Sequence[Guide]) -> Trained: ...

    def calibrate(self, round: int, settings: TrainingSettings) -> dict[str, Tensor]:
        """The buffers that this device's data changes."""

    def validate(self, round: int, settings: TrainingSettings) -> Scores: ...
