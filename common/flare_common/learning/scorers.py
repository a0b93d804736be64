"""A task's torchmetrics scorers: fed a whole data set, and pooled over devices by their states."""

import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from flare_common.errors import UnfitError
from flare_common.learning.batches import move
from flare_common.learning.figures import Figures

MOST_STATE_BYTES = 64_000_000
SPARE_BYTES = 64_000
"""For names, and for states that begin as one number and become one for each output."""
MOST_COUNT = 2**44
"""Half a million such counts add up without overflow."""
HELD_VALUES = 1 << 16
BELOW_ONE = 1 - 2**-24
FOLDING = (dim_zero_sum, dim_zero_max, dim_zero_min)

State = dict[str, Tensor]


class Scorers:
    """Fresh copies of the scorers that a task gave."""

    def __init__(self, given: Mapping[str, Any], *, on_device: bool = False) -> None:
        """A device leaves out those whose state is the data itself."""
        if not hasattr(given, "items") or not all(isinstance(s, Metric) for _, s in given.items()):
            raise UnfitError("scorers(site) must return a dict of names and torchmetrics metrics.")
        self.titles = [name for name, _ in given.items()]
        self.server_only = [name for name, scorer in given.items() if _keeps_data(scorer)]
        self.named: dict[str, Metric] = {
            name: deepcopy(scorer).cpu()
            for name, scorer in given.items()
            if not (on_device and name in self.server_only)
        }
        for scorer in self.named.values():
            scorer.reset()
        self._held: list[Sequence[Any]] = []
        self._held_values = 0
        self._logits = False

    def feed(self, predicted: Sequence[Any]) -> None:
        """Take one batch's predictions and targets.

        torchmetrics tells logits from probabilities batch by batch, so a short batch of logits
        between 0 and 1 would be misread. Here many batches are held, and decide together.
        """
        first = predicted[0]
        self._held.append([move(item, torch.device("cpu")) for item in predicted])
        if isinstance(first, Tensor) and first.is_floating_point():
            self._logits = self._logits or bool(((first < 0) | (first > 1)).any())
            self._held_values += first.numel()
            if not self._logits and self._held_values < HELD_VALUES:
                return
        self.flush()

    def flush(self) -> None:
        """Pass the batches that are held on to the scorers."""
        held, self._held, self._held_values = self._held, [], 0
        for title, scorer in self.named.items():
            kind = next(filter(None, (_kind(part) for _, part in _parts(scorer))), None)
            for predicted in held:
                try:
                    scorer.update(*_suited(kind, predicted, self._logits))
                except (ValueError, RuntimeError, TypeError, IndexError) as error:
                    raise UnfitError(
                        f"The scorer '{title}' refuses what it is fed: {error} "
                        "Return its arguments from predict(model, batch)."
                    ) from error

    def figures(self) -> Figures:
        """Numbers, and lists for what a scorer gives by class."""
        with warnings.catch_warnings():
            # A pooled state was never fed.
            warnings.filterwarnings("ignore", "The ``compute`` method")
            return dict(_flattened("", {k: scorer.compute() for k, scorer in self.named.items()}))

    @property
    def limit(self) -> int:
        """The most bytes that a device's states may take, packed or not."""
        size = 8 * sum(getattr(part, name).numel() for _, part, name in self._states())
        if size > MOST_STATE_BYTES:
            raise UnfitError("The scorers' states are over 64 MB. Use fewer thresholds or classes.")
        return size + SPARE_BYTES

    def pack(self) -> bytes:
        """Counts go as differences from row to row, which are mostly zero for a binned curve."""
        arrays = {}
        for key, part, name in self._states():
            state = getattr(part, name)
            array = (state.double() if state.is_floating_point() else state.long()).numpy()
            stepped = array.dtype == np.int64 and array.ndim > 2
            arrays[key] = (np.diff(array, axis=0, prepend=0) if stepped else array).copy()
        return zlib.compress(safetensors.numpy.save(arrays), 9)

    def unpack(self, packed: bytes) -> State:
        """Another machine's states. Raises ValueError unless these scorers could have made them."""
        try:
            arrays = safetensors.numpy.load(zlib.decompressobj().decompress(packed, self.limit))
        except (zlib.error, SafetensorError, KeyError, TypeError) as error:
            raise ValueError("its scorers' states are missing, unreadable or too large") from error
        states = {}
        for key, part, name in self._states():
            array, blank = arrays.pop(key, None), getattr(part, name)
            if array is None or array.dtype not in (np.int64, np.float64):
                raise ValueError(f"it sent no state '{key}'. Give it the server's task")
            if array.shape != blank.shape and (blank.numel() > 1 or array.ndim > 1):
                raise ValueError(f"its state '{key}' has another shape. Give it the server's task")
            stepped = array.dtype == np.int64 and array.ndim > 2
            state = states[key] = torch.tensor(array.cumsum(0) if stepped else array)
            if not _possible(state, blank, part):
                raise ValueError(f"its state '{key}' holds impossible values")
        return states

    def pool(self, states: Iterator[State]) -> None:
        """Become what one scorer would be that had been fed by every device."""
        gathered: dict[str, list[Tensor]] = {key: [] for key, _, _ in self._states()}
        reductions = {key: _reduction(part, name) for key, part, name in self._states()}
        for state in states:
            for key, parts in gathered.items():
                parts.append(state[key])
                if reductions[key] in FOLDING:  # So that memory does not grow with the fleet.
                    parts[:] = [reductions[key](torch.stack(torch.broadcast_tensors(*parts)))]
        for key, part, name in self._states():
            stacked = torch.stack(torch.broadcast_tensors(*gathered[key]))
            setattr(part, name, reductions[key](stacked) if reductions[key] else stacked)

    def _states(self) -> list[tuple[str, Metric, str]]:
        return [
            (".".join(filter(None, (title, path, name))), part, name)
            for title, scorer in self.named.items()
            for path, part in _parts(scorer)
            for name in part.metric_state
        ]


def _parts(scorer: Metric) -> list[tuple[str, Metric]]:
    """A wrapper holds its state in the scorers inside it."""
    return [(path, part) for path, part in scorer.named_modules() if isinstance(part, Metric)]


def _reduction(part: Metric, name: str) -> Any:
    # Private, but the public merge_state refuses a user's own scorer unless it sets a flag.
    return part._reductions[name]


def _keeps_data(scorer: Metric) -> bool:
    return any(
        isinstance(state, list) or _reduction(part, name) is dim_zero_cat
        for _, part in _parts(scorer)
        for name, state in part.metric_state.items()
    )


def _possible(state: Tensor, blank: Tensor, part: Metric) -> bool:
    if _kind(part) and not blank.is_floating_point():  # These are counts.
        return not state.is_floating_point() and bool(((state >= 0) & (state <= MOST_COUNT)).all())
    if state.is_floating_point():
        return bool((state.isfinite() | (state == blank)).all())
    return bool(((state >= -MOST_COUNT) & (state <= MOST_COUNT)).all())


def _kind(part: Metric) -> str | None:
    names = (c.__name__ for c in type(part).__mro__ if "torchmetrics.classif" in c.__module__)
    kinds = ("Binary", "Multiclass", "Multilabel")
    return next((kind for name in names for kind in kinds if name.startswith(kind)), None)


def _suited(kind: str | None, predicted: Sequence[Any], logits: bool) -> Sequence[Any]:
    """Shape a model's output for one scorer, so that scorers of several kinds can share it."""
    if len(predicted) != 2 or not all(isinstance(item, Tensor) for item in predicted):
        return predicted
    scores, targets = predicted
    if not scores.is_floating_point():
        return predicted
    if scores.itemsize < 4:
        scores = scores.float()
    if scores.ndim == targets.ndim + 1 and kind != "Multilabel":
        if kind and scores.shape[:-1] == targets.shape != scores[:, 0].shape:
            scores = scores.movedim(-1, 1)  # Hugging Face puts a token's classes last.
        if scores.shape[1] == 1:
            scores = scores.squeeze(1)
        elif kind:
            scores, logits = scores.softmax(1) if logits else scores, False
            scores = scores[:, 1] if kind == "Binary" and scores.shape[1] == 2 else scores
    if kind == "Binary" and scores.numel() != targets.numel():  # Not every scorer checks.
        raise ValueError(f"scores of shape {[*scores.shape]} do not fit {[*targets.shape]}.")
    if kind and targets.is_floating_point() and targets.equal(targets.round()):
        targets = targets.long()  # A binary cross-entropy has wanted them as floats.
    if not kind or (kind == "Multiclass" and scores.ndim == targets.ndim):
        return scores, targets
    # A binned curve whose last threshold is reached has no corner, and loses the area under it.
    return (scores.sigmoid() if logits else scores).clamp(max=BELOW_ONE), targets


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}_{key}" if name else str(key), item)
    elif (tensor := torch.as_tensor(value)).numel() == 1:
        yield name, float(tensor)
    elif tensor.numel():
        yield name, tensor.flatten(1).tolist() if tensor.ndim > 2 else tensor.tolist()
