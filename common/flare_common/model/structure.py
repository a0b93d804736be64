"""What a model's tensors and layers are, and which of them a run is about."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from flare_common.errors import FlareError, suggestion
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.model.torch_internals import Norm, is_persistent

OPTIONS = (
    *("stride", "padding", "padding_mode", "dilation", "ceil_mode", "output_size", "scale_factor"),
    *("negative_slope", "approximate", "nonlinearity", "num_heads", "batch_first", "num_groups"),
    *("dim", "eps", "norm_first"),
)
"""Of torch's layers: they change what one computes, but not its shapes. A layer's `repr` would
say more, but differs between versions of torch."""


def personal_tensors(model: nn.Module, patterns: Sequence[str]) -> dict[str, Tensor]:
    """Those that the patterns name. A tied tensor is personal if any of its names is."""
    if not patterns:
        return {}
    held = {name: tensor for name, tensor in _tensors(model).items() if _persists(model, name)}
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in held):
            hint = suggestion(pattern, held)[:200]
            raise FlareError(f"personal names '{pattern}', but the model has no such part. {hint}")
    named = {id(tensor) for name, tensor in held.items() if _matches(name, patterns)}
    first = {id(tensor): name for name, tensor in reversed(held.items()) if id(tensor) in named}
    return {name: held[name] for name in reversed(first.values())}


def parts_held_in_eval(module: nn.Module, parent_trains: bool = False) -> list[nn.Module]:
    """Tell a deliberate eval mode from the one that pretrained models are loaded in."""
    children = list(module.children())
    if not module.training:
        trained = [parameter.requires_grad for parameter in module.parameters()]
        frozen = not any(trained) and (bool(trained) or parent_trains)
        if frozen or (parent_trains and not children):
            return [module]
    return [part for child in children for part in parts_held_in_eval(child, module.training)]


def layout_of(model: nn.Module, personal: Collection[Tensor], patterns: Sequence[str]) -> Layout:
    specs: dict[int, TensorSpec] = {}
    owners: dict[int, str] = {}
    own = {id(tensor) for tensor in personal}
    for name, tensor in _tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise FlareError(f"'{name}' has no shape yet. Run one batch through it in model().")
        if id(tensor) in specs or id(tensor) in own or not _persists(model, name):
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(tensor, nn.Parameter):
            role = Role.TRAINED if tensor.requires_grad else Role.FROZEN
        elif not owner.training:
            role = Role.FROZEN
        else:
            role = Role.STATISTIC if isinstance(owner, Norm) else Role.BUFFER
        if tensor.layout != torch.strided:
            raise FlareError(
                f"'{name}' is sparse. Make it dense, or a buffer that is not persistent."
            )
        if role is Role.TRAINED and tensor.is_complex():
            raise FlareError(f"'{name}' is complex. Hold its two parts as real parameters.")
        if tensor.numel() and (other := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise FlareError(
                f"'{name}' and '{other}' share memory. To tie them, give both the same Parameter."
            )
        dtype = str(tensor.dtype).removeprefix("torch.")
        specs[id(tensor)] = TensorSpec(name, tuple(tensor.shape), dtype, role)
    shared = ((n, module) for n, module in model.named_modules() if not _matches(n + ".", patterns))
    layout = Layout(specs.values(), {n: kind for n, module in shared if (kind := _kind(module))})
    if not layout.size:
        raise FlareError(
            "The model has no weights to train. Set requires_grad on some that are not personal."
        )
    return layout


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


def _persists(model: nn.Module, name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    return is_persistent(model.get_submodule(module), attribute)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def _kind(module: nn.Module) -> str:
    """Renaming a class of one's own changes nothing, unless the name is all there is to it."""
    base = next(k for k in type(module).__mro__ if k.__module__.startswith("torch.nn.modules."))
    if base is nn.Module or base.__module__.endswith(".container"):
        bare = not any(True for _ in module.children()) and not module.state_dict()
        return type(module).__name__ if bare and type(module) is not base else ""
    held = vars(module)
    options = ", ".join(f"{name}={held[name]}" for name in OPTIONS if held.get(name) is not None)
    return f"{base.__name__}({options})" if options else base.__name__
