"""The processes of one trial: all started alike, and all ended with whatever they started."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE = 300


class TrialError(Exception):
    pass


class Processes:
    def __init__(self, folder, programs, environment):
        self.folder = folder
        self._programs = programs
        self._started = {}
        self._family = set()
        self._held = False
        self._environment = {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONUNBUFFERED": "1",
        } | environment

    def start(self, name, program, *arguments):
        # Like an Arm device beside an x86 server, a device computes with other kernels.
        kernels = {"ATEN_CPU_CAPABILITY": "default"} if name.startswith("device") else {}
        with (self.folder / f"{name}.log").open("a") as log:
            self._started[name] = psutil.Popen(
                [self._programs / program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment | kernels,
                cwd=self.folder,
                start_new_session=True,
            )

    def run(self, name, program, *arguments):
        """Wait for a step of the set-up."""
        self.start(name, program, *arguments)
        try:
            self._started[name].wait(PATIENCE)
        except psutil.TimeoutExpired:
            raise TrialError(f"{name} took over {PATIENCE} s") from None
        self.check()
        del self._started[name]

    def hold_devices(self, held):
        if held != self._held:
            self._held = held
            for name, process in self._started.items():
                if name.startswith("device"):
                    process.suspend() if held else process.resume()

    def check(self):
        for name, process in self._started.items():
            if process.poll():
                raise TrialError(f"{name} ended with status {process.returncode}")

    def usage(self):
        """Resident bytes, with shared libraries counted once, and processor seconds so far."""
        own = shared = seconds = 0
        for process in self._living():
            with suppress(psutil.Error):
                memory = process.memory_info()
                own, shared = own + memory.rss - memory.shared, max(shared, memory.shared)
                seconds += sum(process.cpu_times()[:4])
        return own + shared, seconds

    def _living(self):
        # Remembered, because a child outlives its parent and some start sessions of their own.
        self._family = {p for p in self._family | set(self._started.values()) if p.is_running()}
        pids = {process.pid for process in self._family}
        for process in sorted(psutil.Process().children(recursive=True), key=_birth):
            with suppress(psutil.Error):
                if process.pid not in pids and process.ppid() in pids:
                    self._family.add(process)
                    pids.add(process.pid)
        return self._family

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stopped = set()
        # Stopped first, so that none starts another behind our back.
        while fresh := self._living() - stopped:
            for process in fresh:
                with suppress(psutil.Error):
                    process.suspend()
            stopped |= fresh
        for process in stopped:
            with suppress(psutil.Error):
                process.kill()
        for process in self._started.values():
            process.wait()


def _birth(process):
    return process.create_time(), process.pid
