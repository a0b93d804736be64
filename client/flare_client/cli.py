"""The flare-client command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flare_common.console.command import new_command, run_command, stop_on_signals

app = new_command()


@app.command("check", help="Try what this device needs: torch, state, server, task and memory.")
@app.callback(invoke_without_command=True)
def join(
    context: typer.Context,
    server: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="The server, or its gateways with commas between."),
    ] = None,
    proxy: Annotated[
        str | None, Option(metavar="URL", help="Reach the server through this HTTP proxy.")
    ] = None,
    invite: Annotated[Path | None, Option(help="An invite file, needed once.")] = None,
    task: Annotated[
        str | None, Option(help="A task file or name. Default: the one the server names.")
    ] = None,
    trust: Annotated[
        list[Path] | None,
        Option(metavar="KEY.pub", help="Run tasks that this key has signed. Repeatable."),
    ] = None,
    app: Annotated[
        str | None, Option(metavar="MODULE:ATTR", help="A Flower ClientApp, in place of a task.")
    ] = None,
    node_config: Annotated[
        str | None, Option(metavar="'KEY=VALUE ...'", help="That app's node config.")
    ] = None,
    data: Annotated[Path | None, Option(help="This device's data.")] = None,
    state: Annotated[Path | None, Option(help="Where identity and residual are kept.")] = None,
    name: Annotated[str | None, Option(help="Default: the host name.")] = None,
    partition: Annotated[
        str | None, Option(metavar="I/N", help="Use share I of N of the data, from 0.")
    ] = None,
    export: Annotated[Path | None, Option(help="Keep the current model in this file.")] = None,
    stay: Annotated[bool | None, Option("--stay", help="Join the next run too.")] = None,
    insecure: Annotated[bool | None, Option("--insecure", help="No TLS, no invite.")] = None,
    threads: Annotated[int | None, Option(help="Processor threads for training.")] = None,
    processor: Annotated[
        str | None, Option(help="Where to train, such as cuda. Default: where model() puts it.")
    ] = None,
    save_every: Annotated[
        str | None, Option(metavar="DURATION", help="How often state is saved. Default: 10m.")
    ] = None,
    allowance: Annotated[
        str | None, Option(metavar="SIZE", help="Pause after this much traffic in 30 days.")
    ] = None,
    only_if: Annotated[
        str | None, Option(metavar="COMMAND", help="Train only while this command exits 0.")
    ] = None,
    max_epsilon: Annotated[
        float | None,
        Option(metavar="E", help="Train only with differential privacy, up to this ε in all runs."),
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of these options.")] = None,
) -> None:
    """Train on this device's data for a flare-server."""
    if context.invoked_subcommand:
        return
    from flare_client.options import Options
    from flare_common.console.config import combine, read_toml

    earlier = context.parent.params if context.parent else {}  # Flags typed before "check".
    if earlier.get("config") and not config:
        config = Path(earlier["config"])
    flags = [
        given | {"config": None, "trust": given.get("trust") or None}
        for given in (earlier, context.params)
    ]
    options = combine(Options, read_toml(config), *flags)
    if context.info_name == "check":
        from flare_client.check.checklist import check_device

        raise typer.Exit(check_device(options))
    stop = stop_on_signals()
    from flare_client.main import run_device

    run_device(options, stop)


def main() -> None:
    run_command(app)
