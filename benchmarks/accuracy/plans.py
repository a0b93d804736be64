"""How soon the six reference cases reach, under `--plan` alone, what 0.1.0 has after 150 hours.

    python -m benchmarks.accuracy.plans --data DIR --plan 5MB

That is round 300 at `--every 30m`. A case ends at its target or after `--hours`. The same command
resumes. With `--set task.width=…` the targets no longer apply, so give one with `--target`.
"""

import logging
import threading
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import torch
from typer import Option

from benchmarks.accuracy.run import CASES, DEVICES
from flare_common.console.command import new_command, run_command
from flare_common.console.config import combine, read_assignments
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.paper.reproduction import choose
from flare_lab.simulation import simulate
from flare_server import flags
from flare_server.storage.metrics_file import MetricsFile

TARGETS = dict(zip(CASES, (0.974, 0.961, 0.969, 0.974, 0.613, 0.357), strict=True))

app = new_command()


@app.command()
def main(
    data: flags.Data = None,
    folder: flags.RunFolder = Path("runs/plans"),
    plan: flags.Plan = "5MB",
    case: Annotated[list[str] | None, Option(help=f"Of: {', '.join(CASES)}.")] = None,
    hours: Annotated[float, Option(help="Planned hours after which a case is given up.")] = 150,
    target: Annotated[float | None, Option(help="In place of the cases' own.")] = None,
    assignments: flags.Assignments = None,
    threads: flags.Threads = None,
) -> None:
    """Run the benchmark."""
    logging.getLogger("flare_client").setLevel(logging.WARNING)
    if threads:
        torch.set_num_threads(threads)
    own, times = {"plan": plan} | read_assignments(assignments or []), []
    for name in choose("case", case or (), CASES):
        goal = target or TARGETS[name]
        lines = run_case(name, own, data, folder / plan / name, goal, hours)
        reached = next((line for line in lines if accuracy(line) >= goal), None)
        line = reached or max(lines, key=accuracy)
        times.append(reached and hours_at(line))
        print(
            f"{name}: {'reaches' if reached else 'does not reach'} {goal}, with "
            f"{accuracy(line):.4f} in round {line['round']}, after {hours_at(line):.1f} h and "
            f"{line['carrier_bytes'] / 1000:.0f} kB",
            flush=True,
        )
    if all(times):
        print(f"Geometric mean {geometric_mean(times):.1f} h, longest {max(times):.1f} h.")


def run_case(name, own, data, folder, goal, hours):
    case, stop = CASES[name], threading.Event()

    def watch(line):
        if accuracy(line) >= goal or hours_at(line) >= hours:
            stop.set()

    for line in MetricsFile(folder).records():
        watch(line)
    if not stop.is_set():
        task = load_task(case.task)
        settings = combine(Settings, task.settings, case.settings, own)
        options = {"presence": case.presence, "stop": stop, "on_round": watch}
        simulate(task, folder, settings, DEVICES, data, **options)
    return MetricsFile(folder).records()


def accuracy(line):
    return line.get("metrics", {}).get("accuracy", 0)


def hours_at(line):
    return line["planned_seconds"] / 3600


if __name__ == "__main__":
    run_command(app)
