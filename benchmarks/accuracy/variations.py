"""`flare` with one thing changed at a time, on narrowed forms of the reference cases.

    python -m benchmarks.accuracy.variations parts --data DIR
    python -m benchmarks.accuracy.variations fleets --data DIR

`parts` takes each part out of the algorithm. `fleets` changes the fleet's size, the budget and the
scale of the loss. A figure is the mean accuracy of the last three evaluations. Both resume.
"""

import logging
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch

from benchmarks.accuracy.run import CASES, plan
from flare_common.algorithms import BUILT_IN
from flare_common.algorithms.flare import delta, guides, update
from flare_common.console.command import new_command, run_command, stop_on_signals
from flare_common.console.config import read_assignments
from flare_lab.paper.results import markdown
from flare_lab.paper.trials import run_trials
from flare_server import flags

NARROW = {
    "mnist-shards": {"task.width": 0.5, "task.test_examples": 3000},
    "shakespeare": {"task.width": 0.4},
    "mnist-adam": {"task.width": 0.5, "task.test_examples": 3000},
}
SGD, ADAM = ["mnist-shards", "shakespeare"], ["mnist-adam"]
SHORT = {"rounds": 100, "eval_every": 5}

app = new_command()


def without(guide):
    flare = BUILT_IN["flare"]
    return patch.dict(
        BUILT_IN, flare=replace(flare, guides=[g for g in flare.guides if g != guide])
    )


PARTS = {
    "the pull": (without(guides.Pull), NARROW),
    "the clip": (without(guides.StepLimit), SGD),
    "the spread": (patch.object(update, "spread", lambda sums, layout: None), SGD),
    "the slope": (without(guides.Slope), NARROW),
    "the long stride": (patch.object(delta, "MOST_STRETCH", 1.0), NARROW),
    "the ceiling": (patch.object(delta, "ceiling", lambda round: 1e9), NARROW),
    "the lone gain": (patch.object(delta, "LONE_GAIN", 1.0), SGD),
    "the damping": (patch.object(delta, "MOST_HALVINGS", 0), SGD),
    "warm Adam": (without(guides.WarmAdam), ADAM),
    "ranking by second moment": (without(guides.NoteSquares), ADAM),
}


def scorer(folder, data, assignments):
    stop, overrides = stop_on_signals(), read_assignments(assignments or [])
    logging.getLogger("flare_client").setLevel(logging.WARNING)
    torch.set_num_threads(1)

    def score(case, label="", seed=0, devices=10, loss_scale=1, **settings):
        trial = plan(case, "flare", SHORT | NARROW[case] | settings | overrides, seed, {})
        loss = trial.task.loss
        task = replace(trial.task, loss=lambda model, batch: loss_scale * loss(model, batch))
        trial = replace(trial, case=f"{case} {label}".strip(), task=task, devices=devices)
        [curve] = run_trials([trial], folder, data, stop)
        return (
            "diverged" if curve.diverged else f"{fmean(p.accuracy for p in curve.points[-3:]):.3f}"
        )

    return score


def seed_rows(score, cases):
    return [{"": f"seed {seed}"} | {c: score(c, seed=seed) for c in cases} for seed in range(3)]


@app.command()
def parts(
    data: flags.Data = None,
    folder: flags.RunFolder = Path("runs/variations"),
    assignments: flags.Assignments = None,
) -> None:
    """Take out each part of the algorithm."""
    score = scorer(folder, data, assignments)
    rows = seed_rows(score, NARROW)
    for part, (removed, cases) in PARTS.items():
        with removed:
            rows.append({"": f"without {part}"} | {c: score(c, f"without {part}") for c in cases})
    print(markdown(rows))


@app.command()
def fleets(
    data: flags.Data = None,
    folder: flags.RunFolder = Path("runs/variations"),
    assignments: flags.Assignments = None,
) -> None:
    """Change the fleet's size, the budget and the scale of the loss."""
    score, cases = scorer(folder, data, assignments), SGD
    rows = seed_rows(score, cases)
    scaled = {c: score(c, "loss 100", loss_scale=100, lr=CASES[c].rate / 100) for c in cases}
    rows.append({"": "loss × 100, rate ÷ 100"} | scaled)
    for devices, uplink in product((3, 10, 50), ("128B", "3kB", "100kB")):
        scores = {case: score(case, devices=devices, uplink=uplink) for case in cases}
        rows.append({"": f"{devices} devices, {uplink}"} | scores)
    print(markdown(rows))


if __name__ == "__main__":
    run_command(app)
