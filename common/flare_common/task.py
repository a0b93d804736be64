"""A user's task: finding it, checking it and filling in what it leaves out."""

import difflib
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import default_collate

from flare_common.errors import FlareError, suggestion
from flare_common.learning.losses import default_loss, loss_of
from flare_common.learning.randomness import seeded
from flare_common.model.sharing import may_keep_parts, share_parts
from flare_common.model.torch_internals import PlainSGD, without_compile_wrappers
from flare_common.model.weights import Weights, find_processor
from flare_common.site import Site
from flare_common.task_import import import_file

if TYPE_CHECKING:
    from flare_common.packs.archive import Pack

ENTRY_POINTS = "flare.tasks"
REQUIRED = ("model", "train_data")
VALUES = ("settings", "version", "personal")
ARGUMENTS = {
    "model": ("site",),
    "train_data": ("site",),
    "test_data": ("site",),
    "validation_data": ("site",),
    "collate": ("examples",),
    "loss": ("model", "batch"),
    "optimizer": ("model", "site"),
    "scheduler": ("optimizer", "site"),
    "train_step": ("model", "batch", "optimizers"),
    "metrics": ("model", "batch"),
    "predict": ("model", "batch"),
    "scorers": ("site",),
}
COMMON_WORDS = ("scheduler", "train_step", "predict", "scorers")
"""A function of the task's own is often named much like these, so its arguments must fit too."""
USUAL_AFFIXES = re.compile(r"^(get|make|build|create|compute|configure)_|_(fn|func|function)$")


def sgd(model: nn.Module, site: Site) -> Optimizer:
    return PlainSGD([p for p in model.parameters() if p.requires_grad], {"lr": 0.1})


@dataclass(frozen=True)
class Task:
    """A model, its data and how to train it. The manual describes each part."""

    model: Callable[[Site], nn.Module]
    train_data: Callable[[Site], Any]
    test_data: Callable[[Site], Any] | None = None
    validation_data: Callable[[Site], Any] | None = None
    collate: Callable[[list[Any]], Any] = default_collate
    loss: Callable[[nn.Module, Any], Any] = default_loss
    optimizer: Callable[[nn.Module, Site], Optimizer | Sequence[Optimizer]] = sgd
    metrics: Callable[[nn.Module, Any], Mapping[str, Any]] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    version: str = ""
    name: str = "task"
    installed: bool = False
    scheduler: Callable[[Optimizer, Site], LRScheduler | None] | None = None
    train_step: Callable[[nn.Module, Any, list[Optimizer]], Any] | None = None
    predict: Callable[[nn.Module, Any], tuple[Any, ...]] | None = None
    scorers: Callable[[Site], Mapping[str, Any]] | None = None
    personal: Sequence[str] = ()
    source: str = ""
    """What `load_task` finds it by: its file or its installed name. Empty if made in Python."""
    digest: str = ""
    """Of the task's file, if it has one."""
    pack: "Pack | None" = None
    """What it was unpacked from, which the server offers to devices."""
    scores_a_copy: bool = False
    """Evaluation changes the model, as the check before round 1 has found."""

    def __post_init__(self) -> None:
        patterns = self.personal
        if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
            raise FlareError("""'personal' must be a list of names, such as ["head.*"].""")

    def loss_of(self, model: nn.Module, batch: Any) -> Tensor:
        return loss_of(self.loss, model, batch)

    def weights_of(self, model: nn.Module, site: Site) -> Weights:
        return Weights(model, find_processor(site.processor), self.personal)

    def seeded_model(self, site: Site, seed: int) -> nn.Module:
        find_processor(site.processor)  # Seeding reaches only the generators that exist.
        with seeded(seed):
            model = self.model(site)
        if not isinstance(model, nn.Module):
            raise FlareError(f"model() returned {type(model).__name__}. Return a torch.nn.Module.")
        # Each call must give a model of its own. A small device cannot build two on the off chance.
        if may_keep_parts(self.model):
            with seeded(seed):
                shares = share_parts(model, self.model(site))
            if shares:
                frozen = {id(p): p for p in model.parameters() if not p.requires_grad}
                model = deepcopy(model, frozen)
        return without_compile_wrappers(model)

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Catch slips in those options to which the task's `settings` give a default."""
        defaults = self.settings.get("task", {})
        for key, value in options.items():
            if key not in defaults and difflib.get_close_matches(key.lower(), defaults, cutoff=0.8):
                raise FlareError(f"The task has no option '{key}'. {suggestion(key, defaults)}")
            default = defaults.get(key)
            if isinstance(value, str) and isinstance(default, int | float | list):
                raise FlareError(
                    f"task.{key} cannot be the text {value!r}. "
                    f"Write it like its default, {json.dumps(default)}."
                )


def load_task(name_or_file: str) -> Task:
    path = Path(name_or_file)
    if path.suffix.lower() == ".flare":
        from flare_common.packs.opening import open_pack  # Only a pack pays for these imports.

        pack, file = open_pack(path)
        return replace(load_task(str(file)), pack=pack, source=str(path.resolve()))
    if path.suffix.lower() != ".py":
        return installed_task(name_or_file)
    if not path.is_file():
        raise FlareError(f"There is no task file {path}.")
    return from_module(import_file(path), path.stem)


def installed_task(name: str) -> Task:
    """Find a task by name alone, which is all that a server may ask a device for."""
    installed = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}
    entry = installed.get(name.strip().lower())
    if entry is None:
        raise FlareError(
            f"No task named {name!r} is installed. {suggestion(name, installed)} "
            "For your own, pass --task FILE.py."
        )
    return from_module(entry.load(), entry.name, installed=True)


def from_module(module: ModuleType, name: str = "", installed: bool = False) -> Task:
    name = name or module.__name__.rpartition(".")[2]
    known = [*ARGUMENTS, *VALUES]
    defined = {k: v for k, v in vars(module).items() if not inspect.ismodule(v)}
    parts = {key: defined[key] for key in known if key in defined}
    for key, value in defined.items():
        if key not in parts and (meant := _near_miss(key, value, module, {*known} - {*parts})):
            raise FlareError(
                f"The task {name} defines '{key}'. Did you mean '{meant}'? "
                "If not, start its name with an underscore."
            )
    for key in known:
        if key in REQUIRED and key not in parts:
            raise FlareError(f"The task {name} has no {key}(site). Add that function.")
        if key in parts and key in ARGUMENTS and not _takes(parts[key], ARGUMENTS[key]):
            form = f"def {key}({', '.join(ARGUMENTS[key])})"
            raise FlareError(
                f"In the task {name}, '{key}' must be a function: {form}. "
                "If it is something else, start its name with an underscore."
            )
    if not isinstance(parts.get("settings", {}), Mapping):
        raise FlareError(f"In the task {name}, 'settings' must be a dict.")
    parts["version"] = str(parts.get("version", ""))
    file = Path(getattr(module, "__file__", None) or "")
    # By lines, so that a copy made on Windows is the same file.
    text = b"\n".join(file.read_bytes().splitlines()) if file.is_file() else b""
    digest = hashlib.sha256(text).hexdigest()[:8] if text else ""
    source = name if installed else str(file.resolve()) if text else ""
    return Task(**parts, name=name, installed=installed, source=source, digest=digest)


def _takes(function: Any, arguments: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return not isinstance(function, nn.Module)


def _near_miss(key: str, value: object, module: ModuleType, absent: set[str]) -> str | None:
    if key.startswith("_"):
        return None
    if inspect.isfunction(value) and value.__module__ == module.__name__:
        unlike = {word for word in COMMON_WORDS if not _takes(value, ARGUMENTS[word])}
        candidates = absent - {*VALUES} - unlike
    elif isinstance(value, nn.Module):
        candidates = absent & {"loss"}
    elif isinstance(value, dict | str | int):
        candidates = absent & {"settings", "version"}
    elif isinstance(value, list | tuple) and "personal" in absent:
        return "personal" if key.lower().startswith("personal") else None
    else:
        return None
    word = re.sub("^(e?val|valid)_", "validation_", USUAL_AFFIXES.sub("", key.lower()))
    word = word.replace("criterion", "loss")
    return next(iter(difflib.get_close_matches(word, sorted(candidates), n=1, cutoff=0.8)), None)
