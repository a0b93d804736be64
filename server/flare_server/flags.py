"""The flags that `flare-server run` and `flare-lab simulate` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from flare_common.console.command import MOST_THREADS, importing

if TYPE_CHECKING:
    from flare_common.settings import Settings
    from flare_common.task import Task

TaskName = Annotated[str, Option("--task", help="A task file, a pack, or an installed name.")]
RunFolder = Annotated[Path, Option("--run", metavar="DIR", help="The run's folder.")]
Data = Annotated[Path | None, Option(metavar="DIR", help="Where the task finds its data.")]
Rounds = Annotated[int | None, Option(help="The last round.")]
Algorithm = Annotated[
    str | None, Option(help="flare (default), flare-paper, fedavg, ec, ffl, ef21 or fedprox.")
]
Uplink = Annotated[str | None, Option(metavar="SIZE", help="The cap on one update, such as 128B.")]
Downlink = Annotated[
    str | None, Option(metavar="SIZE", help="The cap on one delta. Default: twice the uplink.")
]
Every = Annotated[str | None, Option(metavar="DURATION", help="Time between rounds, such as 30m.")]
Plan = Annotated[
    str | None,
    Option(metavar="SIZE", help="A device's traffic in 30 days, such as 5MB. The rest follows."),
]
Epsilon = Annotated[
    float | None, Option(metavar="E", help="Train with differential privacy, within this ε.")
]
Delta = Annotated[float | None, Option(metavar="D", help="That guarantee's δ. Default: 1e-5.")]
Seed = Annotated[int | None, Option(help="Default: 0.")]
Init = Annotated[Path | None, Option(metavar="FILE", help="Start from these weights.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting. Repeatable.")
]
Threads = Annotated[
    int | None, Option(min=1, max=MOST_THREADS, help="Processor threads for torch.")
]


def default_address(insecure: bool) -> str:
    return "127.0.0.1:9092" if insecure else "[::]:9092"


def task_and_settings(flags: Mapping[str, Any]) -> tuple["Task", "Settings"]:
    """Flags win over --set, that over --config, and that over the task's own settings."""
    from flare_common.console.config import combine, read_assignments, read_toml
    from flare_common.settings import Settings

    config = flags["config"] and Path(flags["config"])
    layers = [
        read_toml(config),
        read_assignments(flags["assignments"] or []),
        {key: flags[key] for key in flags if key in Settings.model_fields and key != "task"},
    ]
    combine(Settings, *layers)  # A typing slip is reported before torch takes its time to load.
    with importing():
        import torch

        from flare_common.task import load_task

    if flags["threads"]:
        torch.set_num_threads(flags["threads"])
    task = load_task(flags["task"])
    settings = combine(Settings, task.settings, *layers)
    task.check_options(settings.task)
    return task, settings
