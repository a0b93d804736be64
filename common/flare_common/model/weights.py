"""A user's model, seen as one flat vector of trained weights and a few other tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from flare_common.errors import FlareError
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.model.torch_internals import EXTRA_STATE, Norm, is_persistent
from flare_common.storage.tensor_file import write_safetensors

CPU = torch.device("cpu")


def best_processor() -> torch.device:
    if not torch.cuda.is_available():
        return CPU
    torch.cuda.init()  # Seeding reaches only generators that exist.
    return torch.device("cuda")


class Weights:
    """Takes over `model`: its trained parameters become views of `flat`.

    A parameter that cannot be a view, because of its type or memory format, keeps its own memory
    for the forward and backward passes and is a view only inside `precise`.
    """

    def __init__(self, model: nn.Module, processor: torch.device = CPU) -> None:
        self.model = model.to(processor)
        self.processor = processor
        self._held_in_eval = _parts_held_in_eval(model, parent_trains=False)
        self.train_mode()
        self.layout = _layout_of(model)
        self.parameters = [model.get_parameter(spec.name) for spec in self.layout.trained]
        doubles = any(p.dtype == torch.float64 for p in self.parameters)
        dtype = torch.float64 if doubles else torch.float32
        self.flat = torch.empty(self.layout.size, dtype=dtype, device=processor)
        self._views = []
        for parameter, span in zip(self.parameters, self.layout.spans, strict=True):
            view = self.flat[span].view(parameter.shape).copy_(parameter.detach())
            self._views.append(view)
            if parameter.dtype == dtype and parameter.is_contiguous():
                parameter.data = view
        self.origin = {spec.name: self.tensor(spec) for spec in self.layout.having(Role.FROZEN)}
        """The tensors that are not trained, as the run began with them."""
        for tensor in self.origin.values():
            tensor.data = tensor.data.contiguous()
        for spec in self.layout.travelling:
            self.origin[spec.name] = self.tensor(spec).contiguous().clone()

    def tensor(self, spec: TensorSpec) -> Tensor:
        module, _, name = spec.name.rpartition(".")
        tensor: Tensor = getattr(self.model.get_submodule(module), name)
        return tensor

    def train_mode(self) -> None:
        self.model.train()
        for part in self._held_in_eval:
            part.eval()

    @torch.no_grad()
    def load(self, values: Tensor, buffers: Mapping[str, Tensor] | None = None) -> None:
        """Make the model compute with `values`, and with `buffers` or else the first ones."""
        self.flat.copy_(values)
        for parameter, view in self._apart():
            parameter.copy_(view)
        for spec in self.layout.travelling:
            self.tensor(spec).copy_((buffers or {}).get(spec.name, self.origin[spec.name]))

    @contextmanager
    def precise(self) -> Iterator[None]:
        """Let an optimiser step the flat weights, where half precision would round steps away."""
        apart = [(parameter, parameter.data, view) for parameter, view in self._apart()]
        for parameter, _, view in apart:
            gradient, parameter.grad = parameter.grad, None
            parameter.data = view
            if gradient is not None:
                parameter.grad = gradient.to(view.dtype).contiguous()
        try:
            yield
        finally:
            for parameter, own, view in apart:
                parameter.grad = None
                parameter.data = own.copy_(view)

    def export(self, path: Path, metadata: Mapping[str, object]) -> None:
        """Write the model as it stands, for `safetensors.torch.load_model`."""
        tensors = {s.name: self.tensor(s).detach().contiguous() for s in self.layout.tensors}
        for name, state in self.model.state_dict().items():
            if name.endswith(EXTRA_STATE) and isinstance(state, Tensor):
                tensors[name] = state.clone()  # Loading demands it, though it never travels.
        write_safetensors(path, tensors, metadata)

    def _apart(self) -> list[tuple[nn.Parameter, Tensor]]:
        # Checked each time, since a recurrent layer on a GPU moves its own weights.
        pairs = zip(self.parameters, self._views, strict=True)
        return [(p, view) for p, view in pairs if p.data_ptr() != view.data_ptr()]


def _parts_held_in_eval(module: nn.Module, parent_trains: bool) -> list[nn.Module]:
    """Tell a deliberate eval mode from the one that pretrained models are loaded in."""
    children = list(module.children())
    trained = [parameter.requires_grad for parameter in module.parameters()]
    frozen = not any(trained) and (bool(trained) or parent_trains)
    if not module.training and (frozen or (parent_trains and not children)):
        return [module]
    return [part for child in children for part in _parts_held_in_eval(child, module.training)]


def _layout_of(model: nn.Module) -> Layout:
    specs: dict[int, TensorSpec] = {}
    owners: dict[int, str] = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    held = parameters | dict(model.named_buffers(remove_duplicate=False))
    for name, tensor in held.items():
        if nn.parameter.is_lazy(tensor):
            raise FlareError(f"'{name}' has no shape yet. Run one batch through it in model().")
        module, _, attribute = name.rpartition(".")
        owner = model.get_submodule(module)
        if id(tensor) in specs or not is_persistent(owner, attribute):
            continue
        if name in parameters:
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
    layout = Layout(specs.values())
    if not layout.size:
        raise FlareError("The model has no weights to train. Set requires_grad on some.")
    return layout
