"""The model that a run begins with."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_model
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from flare_common.errors import DamagedFileError, FlareError
from flare_common.model.layout import Role
from flare_common.model.replica import Replica
from flare_common.model.rounding import Grids, round_to
from flare_common.model.structure import personal_tensors
from flare_common.model.weights import Weights
from flare_common.site import Site
from flare_common.storage.mounts import reading_data
from flare_common.task import Task
from flare_server.storage.base_model import Base
from flare_server.storage.model_file import Checksums, ModelFile, checksums_of


def first_weights(
    task: Task, site: Site, seed: int, init: Path | None, base: Base | None = None
) -> Weights:
    """As `model()` and `init` give them, before any rounding."""
    with reading_data(site.data):
        module = task.seeded_model(site, seed)
    changed = load_init(module, init, task.personal) if init else set()
    weights = task.weights_of(module, site)
    if base:
        frozen = {spec.name: weights.tensor(spec) for spec in weights.layout.having(Role.FROZEN)}
        base.hold(frozen, replaceable=changed.isdisjoint(frozen))
    return weights


def redraw(task: Task, site: Site, seed: int) -> dict[str, Tensor]:
    """The trained tensors under another seed, which shows the random ones from the given."""
    with reading_data(site.data):
        held = task.seeded_model(site, seed ^ 1).named_parameters()
    return {name: p.detach() for name, p in held if p.requires_grad and not is_lazy(p)}


def put_on_grids(weights: Weights, grids: Grids) -> Weights:
    round_to(grids, weights.flat, weights.layout)
    weights.load_flat()
    return weights


def bytes_to_download(weights: Weights, grids: Grids, task: Task, site: Site, seed: int) -> int:
    """What of the first model a device cannot build for itself, as a second try here shows."""
    built = put_on_grids(first_weights(task, site, seed, None), grids)
    wanted, had = (Replica(each, each.flat.float()).digests for each in (weights, built))
    layout = weights.layout
    gridded = {layout.trained[at].name for at in grids}  # These travel at a byte a weight.
    blocks = (block for block, same in zip(layout.blocks, wanted == had, strict=True) if not same)
    return sum((stop - start) // (4 if spec.name in gridded else 1) for spec, start, stop in blocks)


def load_init(model: nn.Module, path: Path, personal: Sequence[str] = ()) -> set[str]:
    """Returns the names of the untrained tensors that the file has changed."""
    before = _untrained(model)
    # No device gets the file's, and neither a resumed server nor its scorer reads it.
    own = personal_tensors(model, personal).values()
    spared = [(tensor, tensor.detach().clone()) for tensor in own if not is_lazy(tensor)]
    try:
        path.open("rb").close()  # The loaders do not all say why they cannot.
        if path.suffix.lower() in (".pt", ".pth", ".bin"):
            model.load_state_dict(_state_dict_in(path))
        else:
            with ModelFile(path) as file:
                load_kept(model, file)
    except OSError as error:
        raise FlareError(f"Cannot read --init {path}: {error.strerror or error}.") from error
    except (DamagedFileError, SafetensorError, TypeError) as error:
        raise _unreadable(path) from error
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise FlareError(f"--init {path} does not fit the task's model. {cause}") from error
    for tensor, made in spared:
        tensor.detach().copy_(made)
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise FlareError(f"--init {path} holds NaN or infinity in '{name}'.")
    return {name for name, checksum in _untrained(model).items() if before.get(name) != checksum}


def load_kept(model: nn.Module, file: ModelFile) -> None:
    """Load a safetensors file, checked. Raises RuntimeError if it does not fit `model`."""
    if file.checksums:
        file.check()
    if not file.base:
        load_model(model, file.path)
        return
    state = model.state_dict()
    given = file.tensors.keys() | file.base.keys()
    if unknown := given - state.keys():
        raise RuntimeError(f"The model has no '{min(unknown)}'.")
    tied = {state[name].data_ptr() for name in given}
    if absent := [name for name in state.keys() - given if state[name].data_ptr() not in tied]:
        raise RuntimeError(f"The file has no '{min(absent)}'.")
    made = checksums_of({name: state[name] for name in file.base})
    lacking = {name: checksum for name, checksum in file.base.items() if made[name] != checksum}

    def load_base(holder: ModelFile | None) -> None:
        if holder:
            holder.check()
            _load_some(model, holder.path, lacking)

    Base(file.path.resolve().parents[1]).use(lacking, load_base)
    _load_some(model, file.path, file.tensors)


def _load_some(model: nn.Module, path: Path, names: Iterable[str]) -> None:
    with safe_open(path, "pt") as file:
        model.load_state_dict({name: file.get_tensor(name) for name in names}, strict=False)


def _untrained(model: nn.Module) -> Checksums:
    held = (*model.named_parameters(), *model.named_buffers())
    dense = {name: t for name, t in held if t.layout == torch.strided and not is_lazy(t)}
    return checksums_of(
        {name: tensor for name, tensor in dense.items() if not tensor.requires_grad}
    )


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
