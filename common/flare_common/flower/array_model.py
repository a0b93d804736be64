"""A Flower app's named arrays, held in a module so that they train like any task's model."""

from collections.abc import Mapping

import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor, nn

from flare_common.errors import FlareError
from flare_common.model.layout import Role
from flare_common.model.weights import Weights

Sources = Mapping[str, str]
"""For each of the app's arrays, in order, the name it is held under. Tied arrays share one."""


def holder_of(tensors: Mapping[str, tuple[Tensor, Role]]) -> nn.Module:
    holder = nn.Module()
    for name, (tensor, role) in tensors.items():
        *path, attribute = name.split(".")
        owner = holder
        try:
            for part in path:
                if not isinstance(getattr(owner, part, None), nn.Module):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            if role is Role.BUFFER:
                owner.register_buffer(attribute, tensor)
            else:
                owner.register_parameter(attribute, nn.Parameter(tensor, role is Role.TRAINED))
        except KeyError as error:
            raise FlareError(
                f"An array cannot be named {name!r}. Use the names of the model's state_dict()."
            ) from error
    return holder


def tensors_in(arrays: ArrayRecord) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}


def arrays_of(weights: Weights, sources: Sources) -> ArrayRecord:
    """The model as it stands, in the form that the app knows."""
    held = {s.name: Array(weights.tensor(s).detach().cpu()) for s in weights.layout.tensors}
    return ArrayRecord({name: held[source] for name, source in sources.items()})
