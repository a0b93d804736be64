"""A user's model, seen as one flat vector of trained weights and a few other tensors."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from flare_common.errors import FlareError, UnfitError
from flare_common.model.entries import Indices
from flare_common.model.layout import Role, TensorSpec
from flare_common.model.structure import layout_of, parts_held_in_eval, personal_tensors
from flare_common.model.torch_internals import EXTRA_STATE
from flare_common.storage.tensor_file import write_safetensors


def find_processor(name: str | None) -> torch.device | None:
    if name is None:
        return None
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:150]
        raise FlareError(f"The processor {name!r} cannot be used: {cause}. Try cpu.") from error


class Weights:
    """Takes over `model`: its trained parameters become views of `flat`.

    A parameter that cannot be a view, because of its type or memory format, keeps its own memory
    for the forward and backward passes and is a view only inside `precise`.
    """

    def __init__(
        self, model: nn.Module, processor: torch.device | None = None, personal: Sequence[str] = ()
    ) -> None:
        """With no `processor` the model stays where it is."""
        self.model = model.to(processor) if processor else model
        self._held_in_eval = parts_held_in_eval(model)
        self.train_mode()
        self._personal = [*personal_tensors(model, personal)]
        self.layout = layout_of(model, self.personal.values(), personal)
        self.parameters = [model.get_parameter(spec.name) for spec in self.layout.trained]
        self.processor = self.parameters[0].device
        doubles = any(p.dtype == torch.float64 for p in self.parameters)
        dtype = torch.float64 if doubles else torch.float32
        self.flat = torch.empty(self.layout.size, dtype=dtype, device=self.processor)
        self._holds: set[int] = set()
        """The digest of the model in `flat`, if that is known. It is shared along with `flat`."""
        recurrent = (m for m in model.modules() if isinstance(m, nn.RNNBase))
        # cuDNN wants a recurrent layer's weights in a block of its own.
        packed = {p for layer in recurrent for p in layer.parameters() if p.is_cuda}
        self._views = []
        for parameter, span in zip(self.parameters, self.layout.spans, strict=True):
            view = self.flat[span].view(parameter.shape).copy_(parameter.detach())
            self._views.append(view)
            if parameter.dtype == dtype and parameter.is_contiguous() and parameter not in packed:
                parameter.data = view
        self.origin = {spec.name: self.tensor(spec) for spec in self.layout.having(Role.FROZEN)}
        """The tensors that are not trained, as the run began with them."""
        for tensor in self.origin.values():
            tensor.data = tensor.data.contiguous()
        for spec in self.layout.travelling:
            self.origin[spec.name] = self.tensor(spec).contiguous().clone()
        buffers = self.layout.having(Role.BUFFER)
        self.first_buffers = {spec.name: self.origin[spec.name].clone() for spec in buffers}
        """As `model()` made them here, until they have been compared with the server's."""
        self.extra_state()

    def share(self, other: "Weights") -> None:
        """Take turns in the memory of a model with the same layout. Personal tensors stay apart."""
        self.flat, self._views = other.flat.copy_(self.flat), other._views
        self._holds = other._holds
        self._holds.clear()
        for spec in self.layout.tensors:
            self.tensor(spec).data = other.tensor(spec).data
        self.origin = other.origin
        for name, buffer in other.first_buffers.items():
            if buffer.equal(self.first_buffers[name]):
                self.first_buffers[name] = buffer

    @property
    def personal(self) -> dict[str, Tensor]:
        """The tensors that stay on this machine. The layout knows nothing of them."""
        return {name: self._named(name) for name in self._personal}

    def extra_state(self) -> dict[str, Tensor]:
        """What modules add to the state dict. Loading demands it, though it never travels."""
        states = {
            f"{name}.{EXTRA_STATE}".removeprefix("."): module.get_extra_state()
            for name, module in self.model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        for name, state in states.items():
            if not isinstance(state, Tensor):
                raise UnfitError(
                    f"'{name}' is a {type(state).__name__}, which safetensors cannot save or load. "
                    "Have get_extra_state return a tensor, or keep it as a plain attribute."
                )
        return states

    def tensor(self, spec: TensorSpec) -> Tensor:
        return self._named(spec.name)

    def train_mode(self) -> None:
        self.model.train()
        for part in self._held_in_eval:
            part.eval()

    @torch.no_grad()
    def load(
        self, values: Tensor, buffers: Mapping[str, Tensor] | None = None, digest: int | None = None
    ) -> None:
        """Make the model compute with `values`, and with `buffers` or else the first ones.

        Their `digest` spares the copy if `flat` is known to hold them.
        """
        if digest not in self._holds:
            self.flat.copy_(values)
        self._holds.clear()  # Whatever runs the model may change it.
        self.load_flat()
        for spec in self.layout.travelling:
            self.tensor(spec).copy_((buffers or {}).get(spec.name, self.origin[spec.name]))

    def holds(self, digest: int) -> None:
        """Note that `flat` is the model with this digest. Nothing may write to it before `load`."""
        self._holds.clear()
        self._holds.add(digest)

    def follow(self, values: Tensor, changed: Indices, before: int, after: int) -> None:
        """If `flat` holds the model whose digest was `before`, keep it equal to `values`."""
        if before in self._holds:
            where = torch.tensor(changed, device=self.processor)
            self.flat[where] = values[where].to(self.flat.dtype)
            self.holds(after)

    @torch.no_grad()
    def load_flat(self) -> None:
        """Bring the parameters that are no views up to date with `flat`."""
        for parameter, view in self._apart():
            parameter.copy_(view)

    @contextmanager
    def scoring(self, a_copy: bool) -> Iterator[nn.Module]:
        """Yield the model in eval mode, or a copy of it if scoring would change it."""
        try:
            yield (copy.deepcopy(self.model) if a_copy else self.model).eval()
        finally:
            self.train_mode()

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

    def exported(self) -> dict[str, Tensor]:
        """The model as it stands, under the names that `safetensors.torch.load_model` asks for."""
        held = {spec.name: self.tensor(spec) for spec in self.layout.tensors} | self.personal
        extra = {name: state.clone() for name, state in self.extra_state().items()}
        return {name: tensor.detach().contiguous() for name, tensor in held.items()} | extra

    def export(self, path: Path, metadata: Mapping[str, object]) -> None:
        write_safetensors(path, self.exported(), metadata)

    def _named(self, name: str) -> Tensor:
        module, _, attribute = name.rpartition(".")
        tensor: Tensor = getattr(self.model.get_submodule(module), attribute)
        return tensor

    def _apart(self) -> list[tuple[nn.Parameter, Tensor]]:
        # Checked each time, since a recurrent layer on a GPU moves its own weights.
        pairs = zip(self.parameters, self._views, strict=True)
        return [(p, view) for p, view in pairs if p.data_ptr() != view.data_ptr()]
