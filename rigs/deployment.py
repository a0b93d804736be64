"""Real flare-server and flare-client processes, all ended when the block ends."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import load_file

BIN = Path(sys.executable).parent
TINY_TASK = Path(__file__).with_name("tiny_task.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def records(run):
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


class Deployment:
    def __init__(self, folder, task=TINY_TASK, *, host="127.0.0.1", timing=None):
        """`host` is for a server in a network namespace. `timing` replaces the link's."""
        self.folder = folder
        self.task = task
        self.timing = timing
        self.run = folder / "run"
        self.fleet = folder / "fleet"
        self.invite = folder / "invite.txt"
        self.server_port = free_port()
        self.address = f"{host}:{self.server_port}"
        self.processes = []

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        done = self.command("flare-server", "invite", "--fleet", self.fleet, "--devices", 0)
        self.invite.write_text(done.stdout)
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.kill()
            process.wait()
        if kind:
            for log in sorted(self.folder.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}")

    def command(self, program, *arguments, check=True):
        command = [BIN / program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=check, timeout=200)

    def start(self, name, program, *arguments, namespace=None):
        inside = ["ip", "netns", "exec", namespace.name] if namespace else []
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [*inside, *self._program(program), *map(str, arguments)],
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        self.processes.append(process)
        return process

    def server(self, *arguments, namespace=None):
        places = ["--run", self.run, "--fleet", self.fleet, "--listen", self.address]
        command = ["flare-server", "run", "--task", self.task, *places, *arguments]
        return self.start("server", *command, namespace=namespace)

    def device(self, index, count, *arguments, address=None, namespace=None):
        name = f"device-{index}"
        task = ["--task", self.task] if isinstance(self.task, Path) else []
        return self.start(
            name,
            "flare-client",
            *("--server", address or self.address, "--invite", self.invite, *task),
            *("--state", self.folder / name, "--name", name, "--partition", f"{index}/{count}"),
            *arguments,
            namespace=namespace,
        )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def records(self):
        return records(self.run)

    def listening(self):
        return is_listening(self.server_port)

    def wait_for_round(self, number, timeout=120):
        wait_until(lambda: len(self.records()) >= number, timeout)

    def payload(self):
        """Mean bytes up and down for one device in one round after the first."""
        rows = self.records()[1:]
        updates = sum(row["devices"] for row in rows)
        up, down = (sum(row[key] for row in rows) / updates for key in ("up_bytes", "down_bytes"))
        return f"payload {up:.0f} B up and {down:.0f} B down"

    def _program(self, name):
        if self.timing is None:
            return [BIN / name]
        shorten = f"import flare_common.protocol.link as link; link.TIMING = link.{self.timing!r}"
        main = f"from {name.replace('-', '_')}.cli import main; main()"
        return [sys.executable, "-c", f"{shorten}; {main}"]
