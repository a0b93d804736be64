"""A user's task: finding it, checking it and filling in what it leaves out."""

import difflib
import importlib.machinery
import importlib.util
import inspect
import json
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from flare_common.errors import FlareError, suggestion
from flare_common.model.torch_internals import PlainSGD
from flare_common.site import Site

ENTRY_POINTS = "flare.tasks"
REQUIRED = ("model", "train_data")
VALUES = ("settings", "version")
ARGUMENTS = {
    "model": ("site",),
    "train_data": ("site",),
    "test_data": ("site",),
    "validation_data": ("site",),
    "collate": ("examples",),
    "loss": ("model", "batch"),
    "optimizer": ("model", "site"),
    "metrics": ("model", "batch"),
}
USUAL_AFFIXES = re.compile(r"^(get|make|build|create|compute|configure)_|_(fn|func|function)$")


def cross_entropy(model: nn.Module, batch: Any) -> Tensor:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise FlareError("Batches are not (inputs, labels), so the task needs loss(model, batch).")
    inputs, labels = batch
    if not labels.is_floating_point():
        labels = labels.long()
    elif labels.ndim < 2 or labels.shape[1] < 2 or (labels.sum(1) - 1).abs().max() > 0.02:
        # torch would take a regression's targets for probabilities, and learn nonsense in silence.
        raise FlareError(
            "Labels are neither integers nor probabilities, so the task needs loss(model, batch)."
        )
    outputs = model(inputs)
    return nn.functional.cross_entropy(getattr(outputs, "logits", outputs), labels)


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
    loss: Callable[[nn.Module, Any], Tensor] = cross_entropy
    optimizer: Callable[[nn.Module, Site], Optimizer] = sgd
    metrics: Callable[[nn.Module, Any], Mapping[str, Any]] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    version: str = ""
    name: str = "task"
    installed: bool = False

    def seeded_model(self, site: Site, seed: int) -> nn.Module:
        with seeded(seed):
            model = self.model(site)
        if not isinstance(model, nn.Module):
            raise FlareError(f"model() returned {type(model).__name__}. Return a torch.nn.Module.")
        return model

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


def seed_everything(*key: int) -> None:
    """Make whatever the task's code draws next follow from `key`."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed also records a traceback for each absent accelerator, at 0.2 ms a call.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Seed for the code inside alone: the host program's generators go on as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            seed_everything(*key)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def load_task(name_or_file: str) -> Task:
    path = Path(name_or_file)
    if path.suffix.lower() != ".py":
        return installed_task(name_or_file)
    if not path.is_file():
        raise FlareError(f"There is no task file {path}.")
    name = f"flare_task_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # A task may import the files beside it.
    loader.exec_module(module)
    return _from_module(module, path.stem, installed=False)


def installed_task(name: str) -> Task:
    """Find a task by name alone, which is all that a server may ask a device for."""
    installed = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}
    entry = installed.get(name.strip().lower())
    if entry is None:
        raise FlareError(
            f"No task named {name!r} is installed. {suggestion(name, installed)} "
            "For your own, pass --task FILE.py."
        )
    return _from_module(entry.load(), entry.name, installed=True)


def _from_module(module: ModuleType, name: str, installed: bool) -> Task:
    known = [f.name for f in fields(Task) if f.name not in ("name", "installed")]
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
            raise FlareError(f"In the task {name}, '{key}' must be a function: {form}.")
    if not isinstance(parts.get("settings", {}), Mapping):
        raise FlareError(f"In the task {name}, 'settings' must be a dict.")
    parts["version"] = str(parts.get("version", ""))
    return Task(**parts, name=name, installed=installed)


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
        candidates = absent - {*VALUES}
    elif isinstance(value, nn.Module):
        candidates = absent & {"loss"}
    elif isinstance(value, dict | str | int):
        candidates = absent & {*VALUES}
    else:
        return None
    word = re.sub("^(e?val|valid)_", "validation_", USUAL_AFFIXES.sub("", key.lower()))
    word = word.replace("criterion", "loss")
    return next(iter(difflib.get_close_matches(word, sorted(candidates), n=1, cutoff=0.8)), None)
