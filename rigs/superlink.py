"""A deployment whose server runs under a real flower-superlink, on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from rigs import deployment
from rigs.deployment import BIN, Deployment, free_port

ROOT = Path(__file__).parents[1]
APP = ROOT / "flower-app"
PATIENCE = 900
"""A SuperNode loads torch for every message, which can take a minute on a busy machine."""
wait_until = partial(deployment.wait_until, timeout=PATIENCE)


def config_text(values):
    return " ".join(
        f"{key.replace('_', '-')}={json.dumps(value, default=str)}" for key, value in values.items()
    )


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class SuperLink(Deployment):
    def __enter__(self):
        super().__enter__()
        self.port = free_port()
        self.environment = os.environ | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(self.folder / "flower"),
            "XDG_DATA_HOME": str(self.folder / "data-home"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on Linux too.
            "RAY_USAGE_STATS_ENABLED": "0",
            "HOME": str(self.folder),
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        # Without this file Ray asks the clouds' metadata addresses, even with usage stats off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (self.folder / "flower").mkdir()
        (self.folder / "flower" / "config.toml").write_text(
            f'[superlink]\ndefault = "test"\n'
            f'[superlink.test]\naddress = "127.0.0.1:{self.port}"\ninsecure = true\n'
        )
        return self

    def __exit__(self, *error):
        for process in self.processes:
            self.kill(process)
        super().__exit__(*error)

    def kill(self, process):
        """End a process of ours with all that it started."""
        family = []
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True)
        for member in [process, *family]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()

    def crash(self, process):
        """Kill only this process, and see that those it started end by themselves."""
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()  # Flower's children take a zombie for a living parent.
        try:
            wait_until(lambda: not any(map(_lives, family)))
        finally:
            for member in filter(_lives, family):
                member.kill()

    def launch(self, name, program, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            command = [BIN / program, *map(str, arguments)]
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=self.environment, cwd=self.folder
            )
        self.processes.append(process)
        return process

    def superlink(self, *arguments):
        address = ["--host", "127.0.0.1", "--port", self.port]
        process = self.launch("superlink", "flower-superlink", "--insecure", *address, *arguments)
        wait_until(self._listening)
        return process

    def supernode(self, name, **config):
        return self.launch(
            name,
            "flower-supernode",
            *("--insecure", "--superlink", f"127.0.0.1:{self.port}"),
            *("--host", "127.0.0.1", "--port", free_port()),
            *("--node-config", config_text(config)),
        )

    def flwr(self, *arguments):
        command = [BIN / "flwr", *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, env=self.environment, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def submit(self, app, *arguments, **config):
        text = self.flwr("run", app, "--format", "json", "-c", config_text(config), *arguments)
        answer = json.loads(text)
        assert answer["success"], text
        return answer["run-id"]

    def submit_task(self, *arguments, **config):
        places = {"run": self.run, "fleet": self.fleet, "listen": self.address}
        return self.submit(APP, *arguments, **{"task": self.task} | places | config)

    def flwr_log(self, run_id):
        return self.flwr("log", run_id, "--show")

    def wait_for(self, run_id, text):
        def found():
            log = self.flwr_log(run_id)
            assert "Traceback" not in log, log
            return text in log or time.sleep(5)

        wait_until(found)

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
