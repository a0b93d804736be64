"""An existing Flower app, as the task that the rest of the server expects."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result
from torch import Tensor, nn

from flare_common.errors import FlareError
from flare_common.flower.array_model import arrays_of, holder_of, tensors_in
from flare_common.model.layout import Role
from flare_common.task import Task
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]
STATISTICS = ("running_mean", "running_var")


class AppTask:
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
        held = {name: (tensors[name], roles[name]) for name in self.sources.values()}
        self._evaluate_fn = evaluate_fn
        self._scored: dict[int, MetricRecord] = {}
        # The app has its own data. One stand-in example makes the scorer call `_score` once.
        self.task = Task(
            model=lambda site: holder_of(held),
            train_data=lambda site: [],
            test_data=(lambda site: [0]) if evaluate_fn else None,
            validation_data=(lambda site: []) if evaluate_on_devices else None,
            metrics=lambda model, batch: self._score(),
            name="flower-app",
        )

    def begin(self, run: Run) -> None:
        self._run = run
        if self._evaluate_fn and not run.round:
            self._score()

    def complete(self, result: Result) -> None:
        """Put the arrays and the metrics under the app's own names."""
        result.arrays = arrays_of(self._run.weights, self.sources)
        # What `evaluate_fn` returned may hold lists, which the run's records do not.
        result.evaluate_metrics_serverapp |= self._scored

    def _score(self) -> dict[str, Any]:
        assert self._evaluate_fn is not None
        run = self._run
        metrics = self._evaluate_fn(run.round, arrays_of(run.weights, self.sources))
        if metrics is None:
            return {}
        self._scored[run.round] = metrics
        return {name: value for name, value in metrics.items() if not isinstance(value, list)}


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
