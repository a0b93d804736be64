"""An ONNX graph with a free batch dimension, checked against the model that it came from."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import Dim

from flare_common.errors import FlareError
from flare_common.learning.batches import count_examples, load_data, make_batch
from flare_server.exporting.rebuilt import Rebuilt

log = logging.getLogger(__name__)

TRACED, CHECKED = 3, (1, 7)
"""Batch sizes."""
TOLERANCE = 1e-3
LABELS = ("label", "start_positions", "end_positions")


class _Called(Exception):
    """Carries the arguments of the model's call out of the task's code."""


class Inference(nn.Module):
    """The model as its task calls it, with named tensors in and out and nothing else."""

    def __init__(self, model: nn.Module, call: Any) -> None:
        super().__init__()
        self.model = model
        self._call = call

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*inputs).values())

    def outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        given = iter(inputs)
        args, kwargs = _mapped(lambda name, tensor: next(given), self._call)
        output = self.model(*args, **kwargs)
        if isinstance(logits := getattr(output, "logits", None), Tensor):
            return {"logits": logits}
        return _tensors_in(output, "" if isinstance(output, Mapping) else "output")


def write_onnx(rebuilt: Rebuilt, path: Path) -> str:
    model = rebuilt.model()
    chosen = rebuilt.load(model)
    examples = _examples(rebuilt)
    model.eval()
    sizes = (TRACED, *CHECKED)
    calls = [_call_for(rebuilt, model, [*islice(cycle(examples), n, 2 * n)]) for n in sizes]
    if any(parameter.itemsize == 2 for parameter in model.parameters()):
        model.float()  # onnxruntime has few half-precision kernels for a CPU.
    traced, *checked = [_inputs_in(call) for call in calls]
    inference = Inference(model, calls[0]).eval()
    log.info("Tracing the model.")
    with torch.no_grad(), _quietly():
        try:
            program = torch.onnx.export(
                inference,
                tuple(traced.values()),
                input_names=[*traced],
                output_names=[*inference.outputs(*traced.values())],
                dynamic_shapes=(tuple(_free_dimensions(name, traced, checked) for name in traced),),
                dynamo=True,
                verbose=False,
            )
            assert program is not None
            metadata = {key: rebuilt.metadata.get(key, "") for key in ("round", "run", "metrics")}
            metadata |= {k: v for k, v in rebuilt.metadata.items() if k == "privacy"}
            program.model.metadata_props.update(metadata)
            program.save(path)
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            used = [item.name for item in session.get_inputs()]
            results = [session.run(None, {k: i[k].numpy() for k in used}) for i in checked]
        except (OSError, ModuleNotFoundError):
            raise
        except Exception as error:  # torch and onnxruntime raise many kinds.
            cause = " ".join(str(error.__cause__ or error).split())[:300]
            raise FlareError(
                f"This model cannot be made an ONNX graph: {cause} … Use --format safetensors."
            ) from error
        for inputs, result in zip(checked, results, strict=True):
            if not all(map(_agree, result, inference(*inputs.values()))):
                raise FlareError(
                    "The ONNX graph's output differs from the model's, perhaps since that is "
                    "random in eval mode. Use --format safetensors."
                )
    return chosen


def _examples(rebuilt: Rebuilt) -> list[Any]:
    task, cause = rebuilt.task, "its data sets are empty"
    for function in filter(None, (task.test_data, task.validation_data, task.train_data)):
        try:
            data = load_data(function, rebuilt.site, rebuilt.settings.seed)
            count = min(count_examples(data), 2 * max(CHECKED))
            stream = data if isinstance(data, torch.utils.data.IterableDataset) else None
            examples = [*islice(stream, count)] if stream else [data[at] for at in range(count)]
        except Exception as error:  # A server need not hold the devices' data.
            cause = str(error)
        else:
            if examples:
                return examples
    raise FlareError(f"ONNX needs a few examples, and the task gives none: {cause} Give --data.")


@torch.no_grad()
def _call_for(rebuilt: Rebuilt, model: nn.Module, examples: list[Any]) -> Any:
    """Only the task's own code knows how a batch becomes the model's arguments."""

    def catch(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        raise _Called(args, {k: v for k, v in kwargs.items() if not k.startswith(LABELS)})

    task = rebuilt.task
    batch = make_batch(task, examples, range(len(examples)), torch.device("cpu"))
    with model.register_forward_pre_hook(catch, with_kwargs=True):
        for function in filter(None, (task.predict, task.metrics, task.loss)):
            try:
                function(model, batch)
            except _Called as called:
                return called.args
    raise FlareError("The task never calls model(…) itself. Add a predict(model, batch) that does.")


def _inputs_in(call: Any) -> dict[str, Tensor]:
    args, kwargs = call
    inputs = _tensors_in(args[0] if len(args) == 1 else args, "input") | _tensors_in(kwargs, "")
    return {
        k: v.float() if v.is_floating_point() and v.itemsize == 2 else v for k, v in inputs.items()
    }


def _free_dimensions(
    name: str, traced: dict[str, Tensor], others: list[dict[str, Tensor]]
) -> dict[int, Any]:
    """The batch, the length of a sequence of tokens, and whatever else the examples differ in."""
    tensor = traced[name]
    tokens = tensor.ndim == 2 and not tensor.is_floating_point()
    return {
        at: "batch" if at == 0 and size == TRACED else Dim.AUTO
        for at, size in enumerate(tensor.shape)
        if tokens or any(inputs[name].shape[at] != size for inputs in others)
    }


def _agree(result: Any, expected: Tensor) -> bool:
    wanted = expected.double().numpy()
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return result.shape == wanted.shape and np.allclose(result, wanted, 0, TOLERANCE * scale, True)


def _mapped(change: Callable[[str, Tensor], Any], value: Any, name: str = "") -> Any:
    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, Mapping):
        return {k: _mapped(change, v, f"{name}_{k}".lstrip("_")) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(change, item, f"{name}_{at}") for at, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    return value


def _tensors_in(value: Any, name: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    _mapped(found.setdefault, value, name)
    return found


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of much that is not the user's affair, and its result is checked."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
