"""Refusing what cannot be private. It reads no data, so the server can do it before round 1."""

from importlib.util import find_spec

from torch import nn

from flare_common.errors import FlareError, UnfitError
from flare_common.model.torch_internals import Norm
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings
from flare_common.task import Task

NO_FLOWER_APP = (
    "A Flower app runs its own loop, which --epsilon cannot make private. "
    "Write it as a task, or leave out epsilon and use Opacus in the app."
)


def require_opacus() -> None:
    if find_spec("opacus") is None:
        raise FlareError("A private run needs Opacus: pip install 'flare-fl[privacy]'.")


def check_fit_for_privacy(task: Task, weights: Weights, settings: TrainingSettings) -> None:
    if settings.app:
        raise UnfitError(NO_FLOWER_APP)
    by_example = settings.privacy_unit == "example"
    if by_example and task.train_step:
        raise UnfitError(
            "With --epsilon each example's gradient is clipped, which a train_step would bypass. "
            "Define loss(model, batch) in its place."
        )
    weights.train_mode()
    for name, module in weights.model.named_modules():
        if isinstance(module, Norm) and _reads_the_batch(module, by_example):
            raise UnfitError(
                f"'{name}' is a {type(module).__name__} in training, whose statistics --epsilon "
                "cannot protect. Use GroupNorm, as opacus.validators.ModuleValidator.fix(model) "
                "does, or freeze it and call its eval() in model()."
            )
        if not by_example:
            continue
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UnfitError(
                f"'{name}' has a max_norm, which marks the rows that the data uses. "
                "With --epsilon, leave it out."
            )
        if type(module).__module__.startswith("opacus.grad_sample"):
            raise UnfitError(
                "--epsilon applies Opacus itself. Return the plain model and optimiser."
            )


def _reads_the_batch(norm: Norm, by_example: bool) -> bool:
    if norm.track_running_stats:
        return norm.training
    return by_example and "BatchNorm" in "".join(kind.__name__ for kind in type(norm).__mro__)
