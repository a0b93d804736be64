"""Where a device's start goes: processor time from its launch to the end of a one-round run.

    python -m benchmarks.start_up --data DIR

Each figure is the least of three processes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rigs.deployment import Deployment, wait_until

IMPORTS = {
    "Python and torch": "torch",
    "with all that a device imports": "flare_client.cli, flare_client.main, flare_client.assembly",
}


def seconds_of(process):
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def importing(modules):
    code = f"import gc, os; gc.disable(); import {modules}; os._exit(0)"
    return seconds_of(subprocess.Popen([sys.executable, "-c", code]))


def whole_run(data):
    with tempfile.TemporaryDirectory() as name, Deployment(Path(name), "mnist-cnn") as fleet:
        brief = "--rounds", 1, "--status", "off", "--set", "task.test_examples=10"
        fleet.server("--data", data, *brief)
        wait_until(fleet.listening)
        return seconds_of(fleet.device(0, 10, "--data", data))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    for label, modules in IMPORTS.items():
        print(f"{label}: {min(importing(modules) for _ in range(3)):.2f} s")
    print(f"with joining, a round and the exit: {min(whole_run(data) for _ in range(3)):.2f} s")


if __name__ == "__main__":
    main()
