"""The default loss, and the one number in whatever a task's loss returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flare_common.errors import FlareError

NEEDS_A_LOSS = "so the task needs loss(model, batch)."


def default_loss(model: nn.Module, batch: Any) -> Any:
    """The model's own, for a dict batch or a detector's targets. Otherwise cross-entropy."""
    if isinstance(batch, Mapping):
        return model(**batch)
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise FlareError(f"Batches are neither (inputs, labels) nor dicts, {NEEDS_A_LOSS}")
    inputs, labels = batch
    if not isinstance(labels, Tensor):
        return model(inputs, labels)
    if not labels.is_floating_point():
        labels = labels.long()
    elif labels.ndim < 2 or labels.shape[1] < 2 or (labels.sum(1) - 1).abs().max() > 0.02:
        # torch would take a regression's targets for probabilities, and learn nonsense in silence.
        raise FlareError(f"Labels are neither integers nor probabilities, {NEEDS_A_LOSS}")
    outputs = model(inputs)
    return nn.functional.cross_entropy(getattr(outputs, "logits", outputs), labels)


def loss_of(loss: Callable[[nn.Module, Any], Any], model: nn.Module, batch: Any) -> Tensor:
    result = loss(model, batch)
    if isinstance(result, list) and not model.training:
        # A detector gives losses only in train mode. Its norms and dropouts stay in eval mode.
        parents = [module for module in model.modules() if any(True for _ in module.children())]
        try:
            for parent in parents:
                parent.training = True
            result = loss(model, batch)
        finally:
            model.eval()
    return total_loss(result)


def total_loss(result: Any) -> Tensor:
    """A number as it is, an output's `loss`, or the sum of a dict of losses."""
    if isinstance(result, Mapping) and "loss" in result:
        result = result["loss"]
    result = getattr(result, "loss", result)
    parts = [*result.values()] if isinstance(result, Mapping) else [result]
    if not parts or not all(map(_is_number, parts)):
        found = f"has shape {[*result.shape]}" if isinstance(result, Tensor) else "is missing"
        raise FlareError(
            f"The loss {found}. Have loss(model, batch) or train_step return one number, "
            "a dict of them or an object with .loss. A Hugging Face model needs 'labels'."
        )
    return torch.as_tensor(sum(parts[1:], parts[0]))


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
