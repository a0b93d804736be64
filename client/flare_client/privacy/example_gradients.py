"""The gradient of each example's loss, worked out so that no example can touch another's.

The task's loss sees every example as a batch of one, under `vmap` where the model allows that.
Opacus's hooks would trust the loss to be a plain mean and each layer to keep the batch apart, and
a task that does otherwise would leak without a sign.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset, default_collate

from flare_common.errors import UnfitError
from flare_common.learning.batches import move
from flare_common.model.layout import Role
from flare_common.model.torch_internals import tree_leaves, tree_map
from flare_common.model.weights import Weights
from flare_common.task import Task

log = logging.getLogger(__name__)

CHUNK_GRADIENTS = 8_000_000
CHUNK_INPUTS = 250_000
"""The most values that are worked on at once, unless one example or one `batch_size` has more."""
INDEX_SIZE = 64
"""An integer input, such as a token, stands for about this many values."""


class Gradients(NamedTuple):
    """A row for each example that has a finite gradient, and how many have none."""

    parts: list[Tensor]
    norms: Tensor
    losses: Tensor
    failed: int


class _Loss(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, batch: Any) -> Tensor:
        return self._task.loss_of(self.model, batch).reshape(())


class _UsualMemoryFormat(TorchFunctionMode):
    """`vmap` refuses channels last, which changes no value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
            kwargs = kwargs | {"memory_format": torch.contiguous_format}
        return func(*args, **kwargs)


class ExampleGradients:
    """An example that fails is left out, since an error would tell the server that it is there."""

    def __init__(self, task: Task, weights: Weights) -> None:
        self._task, self._weights, self._loss = task, weights, _Loss(task, weights.model)
        self.parameters = {n: p for n, p in self._loss.named_parameters() if p.requires_grad}
        """Personal ones among them."""
        self._most_rows = max(1, CHUNK_GRADIENTS // sum(map(torch.numel, self.parameters.values())))
        self._rows_by_inputs = 0
        kept = [spec.name for spec in weights.layout.having(Role.BUFFER)]
        self._kept_buffers = {f"model.{name}" for name in (*kept, *weights.personal)}
        self._vectorises = True
        self._faults: set[type] = set()

    def of(self, data: Any, rows: Sequence[int], batch_size: int) -> Iterator[Gradients]:
        while rows:
            size = min(self._most_rows, max(batch_size, self._rows_by_inputs))
            chunk, rows = rows[:size], rows[size:]
            if (together := self._together(data, chunk)) is None:
                yield from self._one_by_one(data, chunk)
            else:
                yield together

    def _together(self, data: Any, rows: Sequence[int]) -> Gradients | None:
        self._refused_by_vmap = False
        if not self._vectorises or len(rows) == 1:
            return None
        try:
            batches = self._stacked(data, rows)
            size = sum(
                leaf[0].numel() * (1 if leaf.is_floating_point() else INDEX_SIZE)
                for leaf in tree_leaves(batches)
            )
        except Exception:  # The examples differ in shape, hold other things than tensors, or fail.
            return None
        self._rows_by_inputs = CHUNK_INPUTS // max(size, 1)
        detached = {name: parameter.detach() for name, parameter in self.parameters.items()}
        try:
            with torch.no_grad(), _UsualMemoryFormat():
                each = vmap(grad_and_value(self._loss_at), (None, 0), randomness="different")
                parts, losses = each(detached, batches)
        except Exception:
            log.debug("The model does not run under vmap.", exc_info=True)
            self._refused_by_vmap = True
            return None
        return self._finite([*parts.values()], losses)

    def _stacked(self, data: Any, rows: Sequence[int]) -> Any:
        """Batches of one along a new first dimension. The task's code never sees two examples."""
        collate = self._task.collate
        if collate is not default_collate:
            stacked = default_collate([collate([data[row]]) for row in rows])
        else:
            quick = type(data) is TensorDataset
            batch = [*data[torch.as_tensor(rows)]] if quick else collate([data[r] for r in rows])
            stacked = tree_map(lambda leaf: leaf.unsqueeze(1), batch)
        return move(stacked, self._weights.processor)

    def _one_by_one(self, data: Any, rows: Sequence[int]) -> Iterator[Gradients]:
        parameters, failed = [*self.parameters.values()], 0
        for row in rows:
            try:
                batch = move(self._task.collate([data[row]]), self._weights.processor)
                with torch.enable_grad():
                    loss = self._loss_at({}, batch)
                    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
            except Exception as error:  # The task's own code may raise anything.
                self._complain(error)
                failed += 1
            else:
                yield self._finite([part.to_dense()[None] for part in found], loss.detach()[None])
        # If each example works alone, the model is to blame, and will be again.
        self._vectorises &= bool(failed) or not self._refused_by_vmap
        yield Gradients([], torch.empty(0), torch.empty(0), failed)

    def _loss_at(self, parameters: dict[str, Tensor], batch: Any) -> Tensor:
        """On copies of the buffers, which would otherwise carry one example over to the next."""
        own = dict(self._loss.named_buffers())
        given = parameters | {name: buffer.clone() for name, buffer in own.items()}
        loss: Tensor = functional_call(self._loss, given, (batch,))
        for name in self._kept_buffers & own.keys():
            if not given[name].equal(own[name]):
                raise UnfitError(
                    f"Training changes the buffer '{name.removeprefix('model.')}', which "
                    "--epsilon cannot protect. Keep it fixed, or make it a trained parameter."
                )
        return loss

    def _finite(self, parts: list[Tensor], losses: Tensor) -> Gradients:
        parts = [part.float() for part in parts]
        norms = torch.stack([part.reshape(len(part), -1).norm(dim=1) for part in parts]).norm(dim=0)
        if (finite := norms.isfinite() & losses.isfinite()).all():
            return Gradients(parts, norms, losses, 0)
        self._complain(FloatingPointError("its loss or gradient is not finite"))
        parts, failed = [part[finite] for part in parts], int((~finite).sum())
        return Gradients(parts, norms[finite], losses[finite], failed)

    def _complain(self, error: Exception) -> None:
        if type(error) not in self._faults:
            self._faults.add(type(error))
            trace = None if isinstance(error, UnfitError | FloatingPointError) else error
            log.warning("An example is left out of training: %s", error, exc_info=trace)
