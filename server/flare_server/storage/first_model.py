"""The model that a run begins with."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn

from flare_common.errors import FlareError


def load_init(model: nn.Module, path: Path) -> None:
    try:
        path.open("rb").close()  # The loaders do not all say why they cannot.
        if path.suffix.lower() in (".pt", ".pth", ".bin"):
            model.load_state_dict(_state_dict_in(path))
        else:
            load_model(model, path)
    except OSError as error:
        raise FlareError(f"Cannot read --init {path}: {error.strerror or error}.") from error
    except (SafetensorError, TypeError) as error:
        raise _unreadable(path) from error
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise FlareError(f"--init {path} does not fit the task's model. {cause}") from error
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise FlareError(f"--init {path} holds NaN or infinity in '{name}'.")


def _state_dict_in(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Of many kinds, and their texts advise unpickling the file.
        raise _unreadable(path) from error


def _unreadable(path: Path) -> FlareError:
    return FlareError(
        f"Cannot read --init {path}: it is damaged, or of another kind. "
        "Give a safetensors file, or a state dict in a .pt file."
    )
