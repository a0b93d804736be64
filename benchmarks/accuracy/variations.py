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

import torch

from benchmarks.ablation import PARTS, without
from benchmarks.accuracy.run import CASES, plan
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
SGD = ["mnist-shards", "shakespeare"]
SHORT = {"rounds": 100, "eval_every": 5}

app = new_command()


def scorer(folder, data, assignments):
    stop, overrides = stop_on_signals(), read_assignments(assignments or [])
    logging.getLogger("flare_client").setLevel(logging.WARNING)
    torch.set_num_threads(1)

    def score(case, label="", seed=0, devices=10, loss_scale=1, **settings):
        trial = plan(case, "flare", SHORT | NARROW[case] | settings | overrides, seed, {})
        loss = trial.task.loss
        task = replace(trial.task, loss=lambda model, batch: loss_scale * loss(model, batch))
        trial = replace(trial, case=f"{case} {label}".strip(), task=task, devices=devices)
        [outcome] = run_trials([trial], folder, data, stop)
        return (
            "diverged"
            if outcome.diverged
            else f"{fmean(p.accuracy for p in outcome.points[-3:]):.3f}"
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
    for name in map(without, PARTS):
        rows.append({"": name} | {case: score(case, algorithm=name) for case in NARROW})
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
