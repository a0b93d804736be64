"""A server and four device processes, enrolled and over TLS, on real digits."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

from flare_common.console.units import format_size
from flare_common.errors import FlareError
from flare_lab.digits import HELD_OUT, write_digits
from flare_lab.relay import Relay
from flare_server.fleet.register import Fleet
from flare_server.storage.journal import Journal, journal_path
from flare_server.storage.metrics_file import MetricsFile

DEVICES = 4
STOP_GRACE = 5.0


def run_demo(folder: Path | None, rounds: int, stop: threading.Event) -> None:
    folder = folder or Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    if journal_path(folder).exists():
        raise FlareError(f"{folder} holds a run already. Give the demo a new folder.")
    began = time.monotonic()
    print(f"Training a CNN on MNIST digits across {DEVICES} device processes.", flush=True)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flare-demo-")))
        write_digits(scratch)
        invite = scratch / "invite"
        invite.write_text(Fleet(scratch / "fleet").invite(DEVICES))
        port = _free_port()
        counter = stack.enter_context(Relay(port))
        log = stack.enter_context((scratch / "devices.log").open("w+"))
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)
        server = f"run --task mnist-cnn --listen 127.0.0.1:{port} --min-devices {DEVICES}"
        places = ["--run", folder, "--fleet", scratch / "fleet", "--data", scratch]
        processes.append(_start("flare_server", [*server.split(), "--rounds", rounds, *places]))
        for index in range(DEVICES):
            device = f"--server 127.0.0.1:{counter.port} --partition {index}/{DEVICES}"
            places = ["--state", scratch / str(index), "--invite", invite, "--data", scratch]
            name = ["--name", f"device-{index}"]
            processes.append(_start("flare_client", [*device.split(), *name, *places], log))
        while any(process.poll() != 0 for process in processes):
            if stop.wait(0.1):
                raise SystemExit(130)
            if any(process.poll() for process in processes):
                log.seek(0)
                raise FlareError(f"A process of the demo failed. The devices said:\n{log.read()}")
    _summarise(folder, counter.total, time.monotonic() - began)


def _summarise(folder: Path, moved: int, seconds: float) -> None:
    last = MetricsFile(folder).records()[-1]
    with closing(Journal(journal_path(folder), read_only=True)) as journal:
        dense = 2 * 4 * journal.facts.trained_weights * DEVICES * last["round"]
    print(
        f"\nAccuracy      {last['metrics']['accuracy']:.1%} on {HELD_OUT:,} held-out digits, "
        f"after {last['round']} rounds and {seconds:.0f} s\n"
        f"Socket bytes  {format_size(moved)} in all, both ways, TLS and enrolment included "
        f"({moved / DEVICES / last['round']:.0f} B per device and round)\n"
        f"Dense         {format_size(dense)} of float32 weights in as many rounds, "
        f"{dense / moved:,.0f} times as much\n"
        f"Report        {folder / 'report.html'}"
    )


def _start(
    package: str, arguments: list[object], log: IO[str] | None = None
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", package, *map(str, arguments)]
    threads = max(1, (os.cpu_count() or 1) // DEVICES)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, stdout=log, stderr=log, env=environment)


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + STOP_GRACE
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
