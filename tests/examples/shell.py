"""Running commands as a reader of the docs would."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from rigs.deployment import BIN

ROOT = Path(__file__).parents[2]


def shell(script, folder):
    """Return what the script prints. Nothing that it starts outlives it."""
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        ["bash", "-ec", script],
        cwd=folder,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    ) as process:
        try:
            output, _ = process.communicate()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output
