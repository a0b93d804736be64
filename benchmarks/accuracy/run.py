"""Accuracy against bytes on six reference cases: dense, tuned `flare-paper` and `flare`.

    python benchmarks/accuracy/run.py --data DIR

`flare` gets the case's uplink and no other setting. `flare-paper` tries each rate and τ on the
first seed, and keeps the pair that ends best. The same command resumes.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import torch
from typer import Option

from flare_common.console.command import new_command, run_command, stop_on_signals
from flare_common.console.config import combine, read_assignments
from flare_common.errors import FlareError
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.paper import results
from flare_lab.paper.reproduction import choose
from flare_lab.paper.results import Cases, mean_points
from flare_lab.paper.trials import Outcome, Trial, read_outcome, run_trials
from flare_server import flags

HERE = Path(__file__).parent
DEVICES = 10
SEEDS = (0, 1, 2)
RATE_FACTORS = (1.0, 3.0)
COMMON = {"rounds": 300, "eval_every": 10, "steps": 4, "batch_size": 32}
ALGORITHMS = {"fedavg": {"clip": 2}, "flare-paper": {"clip": 2, "tau_decay": 1.01}, "flare": {}}

app = new_command()


@dataclass(frozen=True)
class Case:
    task: str = "mnist-cnn"
    uplink: str = "112B"
    rate: float = 0.1
    taus: tuple[float, ...] = (0.02, 0.05)
    presence: float = 1.0
    settings: Mapping[str, Any] = field(default_factory=dict)


CASES = {
    "mnist": Case(),
    "mnist-shards": Case(settings={"task.split": "shards"}),
    "mnist-absent": Case(presence=0.3),
    "mnist-adam": Case(str(HERE / "mnist_adam.py"), rate=0.001, taus=(0.002, 0.02)),
    "cifar": Case(str(HERE / "cifar_cnn.py"), "216B"),
    "shakespeare": Case(str(HERE / "shakespeare_mlp.py"), "184B", rate=0.3),
}


@app.command()
def main(
    data: flags.Data = None,
    folder: flags.RunFolder = Path("runs/accuracy"),
    case: Annotated[list[str] | None, Option(help=f"Of: {', '.join(CASES)}.")] = None,
    algorithm: Annotated[list[str] | None, Option(help=f"Of: {', '.join(ALGORITHMS)}.")] = None,
    seed: Annotated[list[int] | None, Option(help="Default: 0, 1 and 2.")] = None,
    rate_factor: Annotated[list[float] | None, Option(help="To tune on. Default: 1, 3.")] = None,
    tau: Annotated[list[float] | None, Option(help="To tune on. Default: the case's.")] = None,
    assignments: flags.Assignments = None,
    report: Annotated[bool, Option("--report", help="Run nothing: use what is done.")] = False,
    threads: flags.Threads = None,
) -> None:
    """Run the benchmark. Each option that selects may be repeated."""
    stop = stop_on_signals()
    logging.getLogger("flare_client").setLevel(logging.WARNING)
    if threads:
        torch.set_num_threads(threads)
    overrides = read_assignments(assignments or [])

    def measure(trials: Sequence[Trial]) -> list[Outcome]:
        if not report:
            return run_trials(trials, folder, data, stop)
        return [outcome for trial in trials if (outcome := read_outcome(trial, folder)).finished]

    outcomes = []
    algorithms = choose("algorithm", algorithm or (), ALGORITHMS)
    for (name, chosen), method in product(choose("case", case or (), CASES).items(), algorithms):
        trial = partial(plan, name, method, overrides)
        tuned: Mapping[str, float] | None = {}
        if method == "flare-paper":
            pairs = product(rate_factor or RATE_FACTORS, tau or chosen.taus)
            grid = [{"lr": round(chosen.rate * f, 9), "tau": t} for f, t in pairs]
            tuned = best_of(grid, partial(trial, SEEDS[0]), measure)
        if tuned is not None:
            outcomes += measure([trial(number, tuned) for number in dict.fromkeys(seed or SEEDS)])
    if not outcomes:
        raise FlareError(f"{folder} holds no finished run with these settings.")
    cases = results.by_case(outcomes)
    results.write_data(outcomes, folder)
    results.plot_accuracy(cases, "up_bytes", "Accuracy against bytes", folder / "bytes.png")
    results.plot_accuracy(cases, "round", "Accuracy by round", folder / "rounds.png")
    (folder / "summary.md").write_text(text := summary(cases), encoding="utf-8")
    print(f"{text}\nThe curves and plots are in {folder}.")


def plan(
    name: str, algorithm: str, overrides: Mapping[str, Any], seed: int, tuned: Mapping[str, float]
) -> Trial:
    case = CASES[name]
    task = load_task(case.task)
    own = {"algorithm": algorithm, "seed": seed, "uplink": case.uplink}
    layers = [task.settings, COMMON, case.settings, ALGORITHMS[algorithm], own, tuned, overrides]
    return Trial(name, task, DEVICES, combine(Settings, *layers), case.presence)


def best_of(
    grid: Sequence[Mapping[str, float]],
    trial: Callable[[Mapping[str, float]], Trial],
    measure: Callable[[Sequence[Trial]], list[Outcome]],
) -> Mapping[str, float] | None:
    ends = {
        number: 0 if outcome.diverged else outcome.points[-1].accuracy
        for number, candidate in enumerate(grid)
        for outcome in measure([trial(candidate)])
    }
    return grid[max(ends, key=ends.__getitem__)] if ends else None


def summary(cases: Cases) -> str:
    """A case's target is where `flare-paper` ends. Every figure is from the mean of the seeds."""
    rows, shares = [], {}
    for name, algorithms in cases.items():
        paper = mean_points(algorithms.get("flare-paper", []))
        for algorithm, seeds in algorithms.items():
            row, points = results.summary_row(seeds), mean_points(seeds)
            row |= {f"at round {p.round}": f"{p.accuracy:.3f}" for p in points if p.round == 100}
            if algorithm == "flare-paper":
                settings = seeds[0].trial.settings
                row["tuned to"] = f"lr {settings.lr:g}, τ {settings.tau:g}"
            if paper:
                reached = next((p.round for p in points if p.accuracy >= paper[-1].accuracy), None)
                row["rounds to target"] = reached or "not reached"
                if algorithm == "flare":
                    shares[name] = reached and reached / paper[-1].round
            rows.append(row)
    text = results.markdown(rows)
    if missed := [name for name, share in shares.items() if not share]:
        text += f"\nflare does not reach the target on: {', '.join(missed)}.\n"
    elif known := [share for share in shares.values() if share]:
        text += (
            f"\nflare reaches the target in {geometric_mean(known):.2f} of the rounds (geometric "
            f"mean of {len(known)} cases), and in {max(known):.2f} at worst.\n"
        )
    return text


if __name__ == "__main__":
    run_command(app)
