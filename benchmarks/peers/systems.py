"""How each system is prepared, which is not timed, and how its server and devices are started."""

import json

from benchmarks.peers.jobs import JOBS
from benchmarks.peers.processes import BIN, ROOT, Processes, TrialError
from rigs.deployment import free_port
from rigs.superlink import config_text

NVFLARE_BIN = ROOT / ".venv-nvflare" / "bin"
MOST_ROUNDS = 500
WARM_UP = """
import compileall, importlib, sys, torch, benchmarks.peers.learning
torch.optim.SGD([torch.zeros(1)])
for package in sys.argv[1:]:
    compileall.compile_dir(importlib.import_module(package).__path__[0], quiet=2)
"""


class System(Processes):
    """Its server listens on `port` and writes `run`/metrics.jsonl. Device i dials `ports[i]`."""

    programs = BIN
    packages = ()
    warm = False

    def __init__(self, folder, arm, plan, port, ports):
        self.arm, self.plan, self.port, self.ports = arm, plan, port, ports
        super().__init__(folder, self.programs, self.environment(folder))
        self.task = JOBS[plan.job]
        self.run_folder = folder / "run"
        self.eval_every = max(1, plan.eval_steps // arm.steps)

    def environment(self, folder):
        return {}

    def prepare(self):
        """Nobody pays for compiling bytecode, or for reading torch from a cold disk."""
        if not self.warm:
            self.run("warm-up", "python", "-c", WARM_UP, *self.packages)
            type(self).warm = True

    def own_settings(self):
        settings = {"steps": self.arm.steps, "eval_every": self.eval_every, "deadline": "10m"}
        settings |= {"uplink": self.arm.uplink} if self.arm.uplink else {}
        settings |= {"most_epochs": 2} if self.arm.tuned else {}
        settings |= {f"task.{key}": value for key, value in self.task.options.items()}
        return [f"{key}={value}" for key, value in settings.items()]

    def peer_settings(self):
        self.run_folder.mkdir(exist_ok=True)
        return {
            "job": self.plan.job,
            "data": str(self.plan.data),
            "metrics": str(self.run_folder / "metrics.jsonl"),
            "devices": self.plan.devices,
            "rounds": MOST_ROUNDS,
            "steps": self.arm.steps,
            "tuned": self.arm.tuned,
            "eval_every": self.eval_every,
        }


class Flare(System):
    packages = "flare_client", "flare_common", "flare_server"

    def prepare(self):
        super().prepare()
        self.run("invite", "flare-server", "invite", "--fleet", "fleet", "--devices", 0)

    def start_server(self):
        self.start(
            "server",
            *("flare-server", "run", "--task", self.task.task_flag, "--data", self.plan.data),
            *("--run", self.run_folder, "--fleet", "fleet", "--min-devices", self.plan.devices),
            *("--listen", f"127.0.0.1:{self.port}", "--status", f"127.0.0.1:{free_port()}"),
            *(f"--set={setting}" for setting in self.own_settings()),
        )

    def start_devices(self):
        for index, port in enumerate(self.ports):
            name = f"device-{index}"
            self.start(
                name,
                *("flare-client", "--server", f"127.0.0.1:{port}", "--invite", "invite.log"),
                *("--state", name, "--name", name, "--data", self.plan.data),
                *("--partition", f"{index}/{self.plan.devices}", "--task", self.task.task_flag),
            )


class Flower(System):
    packages = ("flwr",)
    app = ROOT / "benchmarks" / "peers" / "flower_app"

    def environment(self, folder):
        return {
            "FLWR_HOME": str(folder),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }

    def prepare(self):
        super().prepare()
        (self.folder / "config.toml").write_text(
            '[superlink]\ndefault = "local"\n'
            f'[superlink.local]\naddress = "127.0.0.1:{self.port}"\ninsecure = true\n'
        )

    def start_server(self):
        address = "--host", "127.0.0.1", "--port", self.port
        self.start("server", "flower-superlink", "--insecure", *address)

    def start_devices(self):
        self.start("submit", "flwr", "run", self.app, "-c", config_text(self.run_config()))
        for index, port in enumerate(self.ports):
            self.start(
                f"device-{index}",
                *("flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{port}"),
                *("--host", "127.0.0.1", "--port", free_port()),
                *("--node-config", config_text(self.node_config(index))),
            )

    def run_config(self):
        return self.peer_settings()

    def node_config(self, index):
        return {"partition_id": index}


class FlareOnSuperNodes(Flower):
    app = ROOT / "flower-app"

    def run_config(self):
        return {
            "task": self.task.task_flag,
            "data": self.plan.data,
            "run": self.run_folder,
            "listen": "off",
            "status": f"127.0.0.1:{free_port()}",
            "min_devices": self.plan.devices,
            "set": " ".join(self.own_settings()),
        }

    def node_config(self, index):
        return super().node_config(index) | {
            "num_partitions": self.plan.devices,
            "data": self.plan.data,
            "flare_state": self.folder / f"device-{index}",
            "flare_name": f"device-{index}",
        }


class Nvflare(System):
    programs = NVFLARE_BIN
    packages = ("nvflare",)
    admin = "admin@example.com"
    server = "localhost"  # Under any other name the server listens on every interface.

    def environment(self, folder):
        # By default it resends a chunk after 5 s, and so never finishes a round on the slow link.
        patient = {"NVFLARE_STREAMING_RETRY_WAIT": "300", "NVFLARE_STREAMING_RETRY_TIMEOUT": "600"}
        return {"NVFLARE_POC_WORKSPACE": str(folder / "poc")} | (patient if self.arm.slow else {})

    def prepare(self):
        if not (self.programs / "nvflare").exists():
            raise TrialError("nvflare is not installed. Run `make peers`")
        super().prepare()
        (self.folder / "project.yml").write_text(json.dumps(self._project()))
        self.run("provision", "nvflare", "poc", "prepare", "-i", "project.yml")
        self.kits = self.folder / "poc" / "peers" / "prod_00"
        tuning = {"quantisation": self.arm.quantisation, "quick_polls": self.arm.quick_polls}
        settings = json.dumps(self.peer_settings() | tuning)
        self.job = self.folder / "jobs" / "fedavg"
        export = "python", "-m", "benchmarks.peers.nvflare_job.export"
        self.run("export", *export, self.job, settings)

    def start_server(self):
        self._start_kit("server", self.server)

    def start_devices(self):
        for index in range(self.plan.devices):
            self._start_kit(f"device-{index}", f"site-{index}")
        submit = "python", "-m", "benchmarks.peers.nvflare_job.submit"
        self.start("submit", *submit, self.kits / self.admin, self.job, self.plan.devices)

    def _start_kit(self, name, participant):
        # --once skips the restart loop, which sleeps five seconds before the first start.
        self.start(name, self.kits / participant / "startup" / "sub_start.sh", "--once")

    def _project(self):
        participants = [
            {"name": self.server, "type": "server", "fed_learn_port": self.port},
            {"name": self.admin, "type": "admin", "role": "project_admin"},
        ]
        for index, port in enumerate(self.ports):
            relay = {"host": self.server, "port": port}
            participants.append({"name": f"site-{index}", "type": "client", "connect_to": relay})
        builders = [
            "workspace.WorkspaceBuilder",
            "static_file.StaticFileBuilder",
            "cert.CertBuilder",
            "signature.SignatureBuilder",
        ]
        return {
            "api_version": 3,
            "name": "peers",
            "description": "FedAvg",
            "participants": [participant | {"org": "peers"} for participant in participants],
            "builders": [{"path": f"nvflare.lighter.impl.{builder}"} for builder in builders],
        }


SYSTEMS = {
    "flare-fl": Flare,
    "flare-fl on SuperNodes": FlareOnSuperNodes,
    "Flower": Flower,
    "nvflare": Nvflare,
}
