"""What the three commands share: logging, stopping and exit codes."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import typer
import typer.core

from flare_common.console.progress import LogHandler
from flare_common.errors import FlareError

MOST_THREADS = 4096
EXTRAS = {
    "flwr": "flower",
    "grpc": "server",
    "OpenSSL": "server",
    "prometheus_client": "server",
    "matplotlib": "lab",
    "mlxtend": "lab",
    "torchmetrics": "scorers",
    "peft": "peft",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
}
QUIET_LIBRARIES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "GRPC_VERBOSITY": "NONE",
    # Idle threads would otherwise spin for milliseconds, starving other processes and the battery.
    "GOMP_SPINCOUNT": "1000",
}


def new_command(help: str | None = None) -> typer.Typer:
    # With rich installed, typer 0.20 escapes even plain help, and prints "\[required]".
    typer.core.HAS_RICH = False
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def log_to_terminal() -> None:
    """Show progress and warnings. Calling it again changes nothing."""
    handler = LogHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for package in ("flare_common", "flare_client", "flare_server", "flare_tasks", "flare_lab"):
        logger = logging.getLogger(package)
        if not logger.handlers:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)


def run_command(app: typer.Typer) -> None:
    for key, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(key, value)
    log_to_terminal()
    try:
        app()
    except FlareError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:
        if (extra := EXTRAS.get(str(error.name).partition(".")[0])) is None:
            raise
        print(f"Error: This needs {error.name}. Install flare-fl[{extra}].", file=sys.stderr)
        sys.exit(FlareError.exit_code)


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off what torch's import makes, now and up to the exit."""
    gc.disable()
    try:
        yield
    finally:
        if "triton" not in sys.modules:  # It would print its frozen objects as leaks, at the exit.
            gc.freeze()
        gc.enable()


def stop_on_signals() -> threading.Event:
    """The first Ctrl-C or SIGTERM sets the event, for a clean stop. A second Ctrl-C kills."""
    stop = threading.Event()

    def on_signal(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        stop.set()

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    return stop
