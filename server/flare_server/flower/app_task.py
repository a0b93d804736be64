"""An existing Flower app, or a task, as what a strategy trains."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from flwr.app import Array, ArrayRecord, MetricRecord
from torch import Tensor, nn

from flare_common.errors import FlareError
from flare_common.flower.array_model import arrays_of, holder_of, tensors_in
from flare_common.model.layout import Role
from flare_common.model.weights import Weights
from flare_common.site import Site
from flare_common.task import Task
from flare_server.rounds.scoring import Evaluation

log = logging.getLogger(__name__)

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]
STATISTICS = ("running_mean", "running_var")


class AppTask:
    """An app's arrays as a model. Its data and its training are the devices' own."""

    def __init__(
        self,
        arrays: ArrayRecord,
        model: nn.Module | None,
        evaluate_fn: EvaluateFn | None,
        evaluate_on_devices: bool,
    ) -> None:
        tensors = tensors_in(arrays)
        for name, tensor in tensors.items():
            if tensor.isnan().any():
                raise FlareError(f"The array '{name}' in initial_arrays holds NaN.")
        roles, self.sources = _guess(tensors) if model is None else _read(tensors, model)

        def holder(site: Site) -> nn.Module:
            return holder_of({n: (tensors[n].clone(), roles[n]) for n in self.sources.values()})

        self.task = Task(holder, lambda site: [], name="flower-app")
        self.evaluation = Evaluation(self.score if evaluate_fn else None, evaluate_on_devices)
        self.scored: dict[int, MetricRecord] = {}
        self._evaluate_fn = evaluate_fn

    def arrays_of(self, weights: Weights) -> ArrayRecord:
        return arrays_of(weights, self.sources)

    def score(self, round: int, weights: Weights) -> dict[str, float]:
        if not (metrics := self._evaluate_fn and self._evaluate_fn(round, self.arrays_of(weights))):
            return {}
        self.scored[round] = metrics
        return {name: value for name, value in metrics.items() if not isinstance(value, list)}


def starting_from(arrays: ArrayRecord, task: Task) -> Task:
    make = task.model  # Named here, so that `seeded_model` sees whether it holds a module.

    def model(site: Site) -> nn.Module:
        module = make(site)
        try:
            module.load_state_dict(tensors_in(arrays))
        except RuntimeError as error:
            raise FlareError(
                "A task brings its own model, and initial_arrays do not fit it. "
                "Leave them out, or pass an empty ArrayRecord()."
            ) from error
        return module

    return replace(task, model=model)


def state_of(weights: Weights) -> ArrayRecord:
    """A task's model. An ArrayRecord has no bfloat16."""
    state = {k: v for k, v in weights.model.state_dict().items() if isinstance(v, Tensor)}
    return ArrayRecord(
        {k: Array(v.float() if v.dtype == torch.bfloat16 else v) for k, v in state.items()}
    )


def _read(
    tensors: Mapping[str, Tensor], model: nn.Module
) -> tuple[dict[str, Role], dict[str, str]]:
    state = model.state_dict(keep_vars=True)
    if unknown := [name for name in tensors if name not in state]:
        raise FlareError(
            f"initial_arrays has '{unknown[0]}', which the model given to FlareStrategy lacks. "
            "Make the arrays from that model's state_dict()."
        )
    first: dict[int, str] = {}
    sources = {name: first.setdefault(id(state[name]), name) for name in tensors}
    roles = dict.fromkeys(tensors, Role.BUFFER)
    for name in tensors:
        if isinstance(state[name], nn.Parameter):
            roles[name] = Role.TRAINED if state[name].requires_grad else Role.FROZEN
    return roles, sources


def _guess(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Role], dict[str, str]]:
    """Equal arrays may be tied or only copied, so they are held apart. Devices find out which."""
    roles, seen, twins = {}, dict[bytes, str](), []
    for name, tensor in tensors.items():
        if tensor.is_complex():
            raise FlareError(f"'{name}' is complex. Hold its two parts as real parameters.")
        trained = tensor.is_floating_point() and not name.endswith(STATISTICS)
        roles[name] = Role.TRAINED if trained and tensor.isfinite().all() else Role.BUFFER
        varies = trained and tensor.numel() and tensor.min() < tensor.max()
        if varies and (other := seen.setdefault(tensor.numpy().tobytes(), name)) != name:
            twins.append((other, name))
    if twins:
        log.warning(
            "'%s' equals '%s'. If they are tied, only the later one is trained, which is the one "
            "that load_state_dict keeps. FlareStrategy(model=…) keeps both current.",
            *twins[0],
        )
    return roles, {name: name for name in tensors}
