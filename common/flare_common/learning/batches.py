"""Turning a task's data set into batches on the device that computes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from copy import copy
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from flare_common.errors import FlareError
from flare_common.learning.randomness import seeded
from flare_common.site import Site
from flare_common.task import Task


def load_data(function: Callable[[Site], Any], site: Site, seed: int) -> Any:
    # The same at every reload, so that a random split stays one split.
    try:
        with seeded(seed):
            return function(site)
    except (TypeError, AttributeError) as error:
        if site.data is not None or "NoneType" not in str(error):
            raise
        raise FlareError(f"The task's data did not load ({error}). Is --data missing?") from error


def count_examples(data: object) -> int:
    if isinstance(data, IterableDataset) and not isinstance(data, Sized):
        raise FlareError(
            "The task's IterableDataset has no length. Add __len__, with the examples in one pass."
        )
    # A tuple is likelier (inputs, labels) than two examples.
    indexed = hasattr(data, "__getitem__") and not isinstance(data, tuple | Mapping)
    if not (indexed and isinstance(data, Sized)):
        raise FlareError(
            f"The task's data is a {type(data).__name__}. "
            "Return a Dataset with __len__ and __getitem__, or a list."
        )
    return len(data)


def make_batch(task: Task, data: Any, indices: Sequence[int], processor: torch.device) -> Any:
    if type(data) is TensorDataset and task.collate is default_collate:
        rows = torch.as_tensor(indices)
        batch = [tensor[rows] for tensor in data.tensors]
    elif _fetches_many(data.__class__):
        batch = task.collate(data.__getitems__([*indices]))
    else:
        batch = task.collate([data[index] for index in indices])
    return batch if processor.type == "cpu" else move(batch, processor)


def chunks_of(data: Any, size: int) -> Iterator[tuple[Any, range]]:
    """One pass in order, as what `make_batch` takes: a source of examples, and indices into it."""
    total = count_examples(data)
    if isinstance(data, IterableDataset):
        stream = islice(data, total)
        while examples := [*islice(stream, size)]:
            yield examples, range(len(examples))
    else:
        yield from ((data, range(at, min(at + size, total))) for at in range(0, total, size))


@cache
def _fetches_many(kind: type) -> bool:
    """Not if a subclass has replaced only `__getitem__`, which `__getitems__` may pass by."""
    defined = (vars(base).keys() & {"__getitem__", "__getitems__"} for base in kind.__mro__)
    lowest: set[str] = next(filter(None, defined), set())
    return "__getitems__" in lowest and getattr(kind, "__getitems__", None) is not None


def move(batch: Any, processor: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(processor)
    if isinstance(batch, Mapping):
        return {key: move(value, processor) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [move(value, processor) for value in batch]
        return getattr(batch, "_make", type(batch))(moved)
    if is_dataclass(batch):
        batch = copy(batch)
        for field in fields(batch):  # This way of setting works on a frozen one too.
            object.__setattr__(batch, field.name, move(getattr(batch, field.name), processor))
    return batch


def magnitude(batch: Any) -> float:
    """The mean size of a batch's inputs. NaN unless they are dense and floating-point."""
    # Labels are left out, since they may honestly be all zero on one device.
    inputs = next((t for t in _tensors(batch) if t.is_nested or t.numel() > t.shape[0]), None)
    if inputs is None or inputs.is_nested or inputs.layout != torch.strided:
        return math.nan
    return inputs.detach().float().abs().mean().item() if inputs.is_floating_point() else math.nan


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    if is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in fields(batch)]
    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)
    elif isinstance(batch, torch.Tensor) and batch.ndim:
        yield batch
