"""What a device is told once about a run."""

import numpy as np
import torch

from flare_common.console.config import combine
from flare_common.errors import FlareError
from flare_common.flower.app_terms import read_config, write_config
from flare_common.model.digest import Digests
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.model.rounding import EXPONENTS, STRETCH, Grid, Grids
from flare_common.model.torch_internals import COMPILED
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings, TrainingSettings
from flare_common.task import Task

PER_REQUEST = ("lr", "steps", "batch_size", "clip", "tau", "pull_steps", "mu")
"""The settings of a task that one request may change."""


def next_ticket(ticket: int) -> int:
    return (ticket + 1) % 2**32


def write_brief(
    run: bytes,
    task: Task,
    settings: TrainingSettings,
    layout: Layout,
    origin: Digests,
    grids: Grids | None = None,
) -> wire.Brief:
    return wire.Brief(
        run=run,
        task=task.name,
        task_installed=task.installed,
        task_version=task.version,
        settings=settings.model_dump_json(include={*TrainingSettings.model_fields}),
        tensors=[wire.Tensor(**spec._asdict()) for spec in layout.tensors],
        origin=origin.tobytes(),
        layers=layout.layers,
        task_digest=task.digest,
        from_init=isinstance(settings, Settings) and settings.init is not None,
        pack=task.pack.offer if task.pack else None,
        grids={place: wire.Grid(**grid._asdict()) for place, grid in (grids or {}).items()},
    )


def grids_in(brief: wire.Brief, layout: Layout) -> Grids:
    for place, grid in brief.grids.items():
        size = layout.trained[place].size if place < len(layout.trained) else 0
        if not size or len(grid.turns) != -(-size // STRETCH) or grid.exponent not in EXPONENTS:
            raise FlareError("The first model's rounding does not fit its tensors.")
    return {place: Grid(grid.exponent, grid.turns) for place, grid in brief.grids.items()}


def settings_for(job: wire.Train | wire.Validate, settings: TrainingSettings) -> TrainingSettings:
    """The run's settings, with the job's config laid over them or over the Flower app's config."""
    if not job.config:
        return settings
    changes = read_config(job.config)
    if settings.app:
        terms = read_config(settings.app)
        key = "train_config" if isinstance(job, wire.Train) else "evaluate_config"
        terms[key] = {k: v for k, v in (terms[key] | changes).items() if v is not None}
        return settings.model_copy(update={"app": write_config(terms)})
    if fixed := changes.keys() - {*PER_REQUEST}:
        raise FlareError(f"A round cannot set {min(fixed)!r}, only {', '.join(PER_REQUEST)}.")
    replaced = {*changes, *(("most_epochs", "train_for") if "steps" in changes else ())}
    return combine(TrainingSettings, settings.model_dump(exclude=replaced), changes)


def layout_in(brief: wire.Brief) -> Layout:
    for tensor in brief.tensors:
        if not isinstance(vars(torch).get(tensor.dtype), torch.dtype):
            raise ValueError(f"{tensor.dtype!r} is not a type of tensor")
    specs = (
        # Briefs stored by 0.1.0 name a compiled model's tensors by way of its wrapper.
        TensorSpec(t.name.replace(COMPILED, ""), tuple(t.shape), t.dtype, Role(t.role))
        for t in brief.tensors
    )
    return Layout(specs, dict(sorted(brief.layers.items())))


def read_digests(data: bytes, layout: Layout) -> Digests:
    if len(data) != 8 * len(layout.blocks):
        raise ValueError("the digests do not match the model's blocks")
    return np.frombuffer(data, dtype="<u8")
