"""The check before round 1, for what a model does that federated training cannot carry."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from flare_common.errors import UnfitError
from flare_common.learning.batches import chunks_of, make_batch
from flare_common.learning.evaluation import evaluate, scorers_of
from flare_common.learning.randomness import seeded
from flare_common.learning.stepping import Stepper, build_optimizers
from flare_common.model.layout import Role
from flare_common.model.torch_internals import uncompiled
from flare_common.model.weights import Weights
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.storage.tensor_file import checksum_of
from flare_common.task import Task

log = logging.getLogger(__name__)

EXAMPLES = 4
NUDGE = 0.01


def preflight(
    task: Task,
    site: Site,
    settings: TrainingSettings,
    data: Any,
    *,
    trains: bool = True,
    scores: bool = True,
    key: tuple[int, ...] = (0,),
) -> Task:
    """Train and score a copy of the model on a few examples, and see what else has changed.

    Returns the task to go on with. What the task's own code raises is left for a round to report.
    Draws follow from `key`, since a data set may keep the noise that it first gave an example.
    """
    model = task.seeded_model(site, settings.seed)
    with seeded(*key), uncompiled():
        weights = task.weights_of(model, site)
        # At first an adapter is zero and a teacher equals its student, so nothing would show.
        weights.flat[::7] += NUDGE
        weights.load_flat()
        if not (first := next(chunks_of(data, min(settings.batch_size, EXAMPLES)), None)):
            return task
        source, rows = first
        if trains:
            _try_training(task, weights, site, source, rows)
        if not (change := scores and _try_scoring(task, weights, site, Subset(source, rows))):
            return task
    log.warning("Evaluation changes the model: %s. So a copy of it is scored each time.", change)
    return replace(task, scores_a_copy=True)


def check_buffers(weights: Weights, from_init: bool) -> None:
    """Once a device has the server's buffers: were the ones that its `model()` made the same?"""
    for name, own in weights.first_buffers.items():
        # Processors round differently, so tables of sines differ in their last bits.
        if not own.double().allclose(weights.origin[name].double(), 1e-2, 1e-5, equal_nan=True):
            remedy = f"To keep each device's own, add personal = ['{name}'] to the task."
            if not from_init:
                raise UnfitError(
                    f"model() gives the buffer '{name}' other values here than on the server. "
                    f"{remedy} To use the server's, make it a frozen Parameter."
                )
            log.warning("The server's --init replaces the buffer '%s'. %s", name, remedy)
    weights.first_buffers = {}


@torch.enable_grad()
def _try_training(task: Task, weights: Weights, site: Site, source: Any, rows: range) -> None:
    before, shapes = _fixed(weights), _shapes(weights)
    with _only_refusals():
        batch = make_batch(task, source, rows, weights.processor)
        Stepper(task, weights, build_optimizers(task, weights, site), ()).step(batch)
    if name := _first_change(shapes, _shapes(weights)):
        raise UnfitError(
            f"Training adds, resizes or replaces '{name}', and the model's shapes must stay fixed. "
            "Run one batch through the model in model()."
        )
    if name := _first_change(before, _fixed(weights)):
        raise UnfitError(
            f"Training changes '{name}', which is frozen, so the server would never see that. "
            "Make it a buffer, which devices pool at evaluations, or name it in `personal`."
        )


def _try_scoring(task: Task, weights: Weights, site: Site, data: Any) -> str | None:
    def state() -> dict[str, object]:
        own = {name: checksum_of(tensor) for name, tensor in weights.personal.items()}
        return own | _fixed(weights)

    shapes, before = _shapes(weights), state()
    weights.model.eval()
    # Leaving eval mode may undo what entering it did, but only to within rounding.
    name = _first_change(shapes, _shapes(weights)) or _first_change(before, state())
    if not name:
        with _only_refusals():
            evaluate(task, weights, data, len(data), scorers_of(task, site))
        name = _first_change(shapes, _shapes(weights)) or _first_change(before, state())
    return name and f"'{name}' is not as it was"


@contextmanager
def _only_refusals() -> Iterator[None]:
    try:
        yield
    except UnfitError:
        raise
    except Exception:
        log.debug("The task fails in the check.", exc_info=True)


def _shapes(weights: Weights) -> dict[str, object]:
    model = weights.model
    tensors = {name: t.shape for name, t in model.state_dict().items() if isinstance(t, Tensor)}
    trained = zip(weights.layout.trained, weights.parameters, strict=True)
    held = dict(model.named_parameters(remove_duplicate=False))
    replaced = {spec.name: None for spec, p in trained if held.get(spec.name) is not p}
    kinds = {name: type(module) for name, module in model.named_modules()}
    return {**kinds, **tensors, **replaced}


def _fixed(weights: Weights) -> dict[str, object]:
    frozen = {spec.name: weights.tensor(spec) for spec in weights.layout.having(Role.FROZEN)}
    return {name: checksum_of(tensor) for name, tensor in (frozen | weights.extra_state()).items()}


def _first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    return next((n for n in before | after if before.get(n) != after.get(n)), None)
