"""The flare-lab command."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flare_common.console.command import new_command, run_command, stop_on_signals
from flare_common.errors import FlareError
from flare_lab.paper.experiments import EXPERIMENTS
from flare_server import flags

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")

log = logging.getLogger(__name__)
app = new_command("Try flare-fl on one machine.")


@app.command()
def simulate(
    context: typer.Context,
    task: flags.TaskName,
    folder: flags.RunFolder,
    devices: Annotated[int | None, Option(min=1, help="How many share --data.")] = None,
    device_data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="In place of --devices: one device for each folder in DIR, with that as its data.",
        ),
    ] = None,
    data: flags.Data = None,
    presence: Annotated[
        float, Option(min=0, max=1, help="The share of devices that is present in a round.")
    ] = 1.0,
    plan: flags.Plan = None,
    every: flags.Every = None,
    rounds: flags.Rounds = None,
    algorithm: flags.Algorithm = None,
    uplink: flags.Uplink = None,
    downlink: flags.Downlink = None,
    epsilon: flags.Epsilon = None,
    delta: flags.Delta = None,
    seed: flags.Seed = None,
    init: flags.Init = None,
    config: flags.Config = None,
    assignments: flags.Assignments = None,
    threads: flags.Threads = None,
    status: Annotated[
        str, Option(metavar="HOST:PORT", help="Serve the status page, such as on 127.0.0.1:9192.")
    ] = "off",
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to RUN/tensorboard.")] = False,
) -> None:
    """Run a whole fleet in this process, or resume the run in its folder."""
    fleet = devices or 0
    folders = sorted(p for p in device_data.glob("[!.]*") if p.is_dir()) if device_data else []
    if not (fleet or folders):
        raise FlareError("Give --devices N, or --device-data with a folder for each device in it.")
    if folders and fleet not in (0, len(folders)):
        raise FlareError(f"--devices is {fleet}, but {device_data} holds {len(folders)} folders.")
    stop = stop_on_signals()
    loaded, settings = flags.task_and_settings(context.params)
    from flare_lab import simulation
    from flare_server.progress import log_ending, watched

    logging.getLogger("flare_client").setLevel(logging.WARNING if presence < 1 else logging.INFO)
    with watched(folder, settings.rounds, status, tensorboard=tensorboard) as on_round:
        complete = simulation.simulate(
            loaded,
            folder,
            settings,
            folders or fleet,
            data,
            presence=presence,
            stop=stop,
            on_round=on_round,
        )
    log_ending(folder, complete)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The runs' folders.")],
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="Default: comparison.html, or a single run's report.html."),
    ] = None,
) -> None:
    """Lay the curves of several runs over each other, in one HTML file."""
    from flare_lab.report import write_comparison

    print(f"Wrote {write_comparison(runs, output)}.")


@app.command()
def demo(
    folder: Annotated[
        Path | None, Option("--run", metavar="DIR", help="Default: a new folder under runs/.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="The last round.")] = 200,
) -> None:
    """Train on real digits with a server and four device processes."""
    stop = stop_on_signals()
    from flare_lab.demo import run_demo

    run_demo(folder, rounds, stop)


@app.command()
def paper(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(EXPERIMENTS)}.")],
    folder: Annotated[
        Path | None, Option("--run", metavar="DIR", help="Default: runs/paper-NAME.")
    ] = None,
    data: flags.Data = None,
    small: Annotated[bool, Option("--small", help="Scale it down to minutes.")] = False,
    case: Annotated[list[str] | None, Option(help="Only this case. Repeatable.")] = None,
    algorithm: Annotated[
        list[str] | None, Option(help="Only this one, which may be your own. Repeatable.")
    ] = None,
    seed: Annotated[list[int] | None, Option(help="Default: 0. Repeatable.")] = None,
    rounds: flags.Rounds = None,
    assignments: flags.Assignments = None,
    threads: flags.Threads = None,
) -> None:
    """Run one of the paper's experiments, or resume it."""
    stop = stop_on_signals()
    import torch

    from flare_common.console.config import read_assignments
    from flare_lab.paper.reproduction import run_experiment

    if threads:
        torch.set_num_threads(threads)
    logging.getLogger("flare_client").setLevel(logging.WARNING)
    overrides = read_assignments(assignments or [])
    summary = run_experiment(
        name,
        folder,
        data,
        stop,
        small=small,
        cases=case or (),
        algorithms=algorithm or (),
        seeds=seed or (),
        overrides=overrides if rounds is None else overrides | {"rounds": rounds},
    )
    print(summary)


def main() -> None:
    # The simulator has the machine to itself, so its threads may spin for longer between steps.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if HUGE_PAGES.exists():
        # A large tensor is mapped anew for each step, and huge pages take far fewer faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    run_command(app)
