"""`flare-server run` as a Flower ServerApp, with the run config in place of flags."""

import shlex
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flare_common.console.command import MOST_THREADS
from flare_common.errors import FlareError
from flare_server.flags import default_address, task_and_settings
from flare_server.flower.strategy import FlareStrategy
from flare_server.gateway.process import dedicate_process

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    # TOML has no null, so the app's pyproject.toml declares each key as "".
    given = {key.replace("-", "_"): v for key, v in context.run_config.items() if v != ""}
    for key in ("task", "run"):
        if key not in given:
            raise FlareError(f"""The run config has no {key}. Pass -c '{key}="…"' to flwr run.""")
    for key in ("insecure", "tensorboard"):
        if not isinstance(given.setdefault(key, False), bool):
            raise FlareError(f"{key} cannot be {given[key]!r}. Write true or false, unquoted.")
    if type(threads := given.get("threads", 1)) is not int or not 1 <= threads <= MOST_THREADS:
        raise FlareError(f"threads must be a whole number from 1 to {MOST_THREADS}.")
    insecure = bool(given["insecure"])
    try:
        assignments = shlex.split(str(given.get("set", "")))
    except ValueError as error:
        raise FlareError(f"set cannot be {given['set']!r}: {error}.") from error
    flags = {"config": None, "threads": None} | given
    task, settings = task_and_settings(
        flags | {"task": str(Path(str(given["task"])).expanduser()), "assignments": assignments}
    )
    listen = str(given.get("listen", default_address(insecure)))
    dedicate_process()
    FlareStrategy(
        task,
        run=str(given["run"]),
        data=str(given.get("data", "")),
        listen=None if listen.lower() == "off" else listen,
        broker=str(given.get("broker", "")),
        broker_login=str(given.get("broker_login", "")),
        broker_ca=str(given.get("broker_ca", "")),
        fleet=str(given.get("fleet", "")),
        insecure=insecure,
        status=str(given.get("status", "")) or None,
        status_names=str(given.get("status_name", "")).split(),
        tensorboard=bool(given["tensorboard"]),
        settings=settings,
    ).start(grid)
