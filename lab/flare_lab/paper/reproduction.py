"""Running one of the paper's experiments and writing its results."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from flare_common import Site, codec
from flare_common.algorithms import find_algorithm
from flare_common.algorithms.baselines import counts_per_tensor
from flare_common.console.config import combine
from flare_common.errors import FlareError, suggestion
from flare_common.model.entries import Entries
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.settings import MIN_BUDGET, Settings
from flare_common.task import Task, installed_task
from flare_lab.paper import results
from flare_lab.paper.experiments import EXPERIMENTS, Experiment, Values
from flare_lab.paper.sparsity import compare_with_theory
from flare_lab.paper.trials import Trial, run_trials

EVALUATIONS = 20

Choice = TypeVar("Choice")


def run_experiment(
    name: str,
    folder: Path | None,
    data: Path | None,
    stop: threading.Event,
    *,
    small: bool = False,
    cases: Sequence[str] = (),
    algorithms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    overrides: Values | None = None,
) -> str:
    """Run or resume the experiment, and write its results to `folder`. Returns their summary."""
    [(name, experiment)] = choose("experiment", [name], EXPERIMENTS).items()
    folder = folder or Path("runs", f"paper-{name}-small" if small else f"paper-{name}")
    trials = plan(experiment, small, cases, algorithms, seeds, overrides)
    outcomes = run_trials(trials, folder, data, stop)

    compared, title = results.by_case(outcomes), f"{name}, scaled down" if small else name
    results.write_data(outcomes, folder)
    results.plot_accuracy(compared, "round", title, folder / "accuracy.png")
    groups = [group for case in compared.values() for group in case.values()]
    summary = results.markdown([results.summary_row(group) for group in groups])
    if name == "sparsity":
        shares = {trial.case: _share_sent(trial) for trial in trials}
        summary += "\n" + compare_with_theory(compared, shares, title, folder / "sparsity.png")
    (folder / "summary.md").write_text(summary, encoding="utf-8")
    return f"{summary}\nThe curves and plots are in {folder}."


def choose(kind: str, names: Sequence[str], valid: Mapping[str, Choice]) -> dict[str, Choice]:
    """The named choices, or all of them if none is named."""
    keys = [name.strip().lower().replace("_", "-") for name in names]
    for key in keys:
        if key not in valid:
            raise FlareError(f"Unknown {kind} {key!r}. {suggestion(key, valid)}")
    return {key: valid[key] for key in keys or valid}


def plan(
    experiment: Experiment,
    small: bool,
    cases: Sequence[str] = (),
    algorithms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    overrides: Values | None = None,
) -> list[Trial]:
    overrides = overrides or {}
    task, trials = installed_task(experiment.task), {}
    scale = experiment.small if small else {}
    for name, case in choose("case", cases, experiment.cases).items():
        layers = [task.settings, experiment.full, scale, case.settings, overrides]
        common = combine(Settings, *layers)
        assert common.rounds is not None
        defaults = {"eval_every": max(1, common.rounds // EVALUATIONS)} | _equal_bytes(task, common)
        usual = [common.algorithm] if "algorithm" in overrides else experiment.algorithms
        for algorithm in algorithms or usual:
            for seed in seeds or [common.seed]:
                settings = combine(
                    Settings, defaults, *layers, {"algorithm": algorithm, "seed": seed}
                )
                find_algorithm(settings.algorithm)
                trial = Trial(name, task, experiment.devices, settings, case.presence)
                trials[trial.folder] = trial
    return list(trials.values())


def _equal_bytes(task: Task, settings: Settings) -> dict[str, object]:
    """The paper's density, and as the uplink what the codec makes of an update at that density."""
    layout = _layout(task, settings)
    density = settings.for_model(layout.size, len(layout.trained)).density
    random = np.random.default_rng(0)
    indices = np.concatenate(
        [
            span.start + np.sort(random.choice(span.stop - span.start, count, replace=False))
            for span, count in zip(layout.spans, counts_per_tensor(layout, density), strict=True)
        ]
    )
    update = codec.encode_floats(Entries(indices, np.ones(len(indices), np.float32)), layout.size)
    return {"density": density, "uplink": f"{max(len(update), MIN_BUDGET)}B"}


def _share_sent(trial: Trial) -> float:
    """The density, with the one entry that the paper sends from each tensor on top of it."""
    layout = _layout(trial.task, trial.settings)
    return sum(counts_per_tensor(layout, trial.settings.density)) / layout.size


def _layout(task: Task, settings: Settings) -> Layout:
    with torch.device("meta"):
        tensors = task.model(Site(options=settings.task)).named_parameters()
    return Layout(TensorSpec(name, tuple(t.shape), "float32", Role.TRAINED) for name, t in tensors)
