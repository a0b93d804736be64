"""Build the Compose testbed, train on it, print the result and clean up. Exits 0 on success."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

COMPOSE_FILE = Path(__file__).with_name("compose.yaml")
TARGET_ACCURACY = 0.93
PATIENCE = 600
"""Seconds in which some round must end, or a fault be over."""
ROUNDS_PER_FAULT = 20

Record = dict[str, Any]


class Failure(Exception):
    pass


def docker(*arguments: str | Path, check: bool = True) -> str:
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True)
    if check and done.returncode:
        raise Failure(f"docker {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def compose_program() -> list[str]:
    if not shutil.which("docker"):
        raise Failure("The testbed needs Docker with Compose. Install them.")
    docker("version")
    if docker("compose", "version", check=False):
        return ["docker", "compose"]
    if not shutil.which("docker-compose"):
        raise Failure("The testbed needs Docker Compose. Install it.")
    return ["docker-compose"]


def parse_records(text: str) -> list[Record]:
    return [json.loads(line) for line in text.splitlines() if line.endswith("}")]


def weights_in(model: Path) -> dict[str, bytes]:
    """A safetensors file's tensors by name. Their order and the metadata differ between writers."""
    data = model.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), data[start:]
    header.pop("__metadata__", None)
    return {name: body[slice(*tensor["data_offsets"])] for name, tensor in header.items()}


class Testbed:
    def __init__(self, devices: int, gateways: bool) -> None:
        self.count, self.gateways = devices, gateways
        self.services = ("run", "balanced-device") if gateways else ("superlink", "device")
        self.project = f"flare-testbed-{os.getpid()}"
        self.server = ""
        self.devices: list[str] = []
        self.records: list[Record] = []
        self._compose = [*compose_program(), "-f", str(COMPOSE_FILE), "-p", self.project]
        self._compose += ["--profile", "gateways"] * gateways

    def compose(self, *arguments: str, rounds: int | None = None, check: bool = True) -> None:
        settings = {"DEVICES": str(self.count), "ROUNDS": str(rounds or "")}
        done = subprocess.run([*self._compose, *arguments], env=os.environ | settings)
        if check and done.returncode:
            raise Failure(f"Compose could not {arguments[0]} the testbed. It says why above.")

    def up(self, rounds: int | None, *only: str) -> None:
        self.compose("up", "--detach", *only or self.services, rounds=rounds)
        (self.server,), self.devices = map(self.containers, self.services)

    def states(self) -> dict[str, dict[str, Any]]:
        found = json.loads(docker("inspect", self.server, *self.devices))
        return {container["Name"].lstrip("/"): container["State"] for container in found}

    def wait(self, what: str, done: Callable[[], bool], *, while_training: bool = False) -> None:
        give_up = time.monotonic() + PATIENCE
        while not done():
            if self.follow() and while_training:
                give_up = time.monotonic() + PATIENCE
            for name, state in self.states().items():
                # 137 is this program's own kill.
                if state["Status"] == "exited" and state["ExitCode"] not in (0, 137):
                    raise Failure(f"{name} exited with {state['ExitCode']}.")
            if time.monotonic() > give_up:
                raise Failure(f"Waited {PATIENCE} s for {what}.")
            time.sleep(1)

    def wait_for_rounds(self, devices: int) -> None:
        """Until that many devices have been counted in each of several new rounds."""
        self.follow()
        start = len(self.records)
        self.wait(
            f"rounds with {devices} devices",
            lambda: sum(r["devices"] == devices for r in self.records[start:]) >= ROUNDS_PER_FAULT,
        )

    def follow(self) -> bool:
        """Print the news of the run. Returns whether there is any."""
        text = docker("exec", self.server, "cat", "/state/run/metrics.jsonl", check=False)
        news = parse_records(text)[len(self.records) :]
        for record in news:
            if "metrics" in record:
                accuracy = record["metrics"]["accuracy"]
                print(f"Round {record['round']}: {record['devices']} devices, {accuracy:.1%}")
        self.records += news
        return bool(news)

    def containers(self, service: str) -> list[str]:
        labels = {"project": self.project, "service": service}
        filters = [f"--filter=label=com.docker.compose.{k}={v}" for k, v in labels.items()]
        return sorted(docker("ps", "--all", "--format={{.Names}}", *filters).split())


def inspect_containers(bed: Testbed) -> None:
    bed.wait(
        "every container to be healthy",
        lambda: all(state["Health"]["Status"] == "healthy" for state in bed.states().values()),
    )
    for container in (bed.server, bed.devices[0]):
        if docker("exec", container, "id", "-u") == "0":
            raise Failure(f"{container} runs as root.")
    private = ("broker", 4222) if bed.gateways else ("superlink", 8000)
    probe = f"import socket; print(socket.socket().connect_ex({private}))"
    if docker("exec", bed.devices[0], "python", "-c", probe, check=not bed.gateways) == "0":
        raise Failure(f"A device can reach {private}, which is not for devices.")


def train_through_faults(bed: Testbed, rounds: int) -> None:
    # The run gets its last round only with the last fault, so it cannot end in the midst of one.
    bed.up(None)
    bed.wait_for_rounds(bed.count)
    killed, cut_off, network = bed.devices[0], bed.devices[-1], f"{bed.project}_default"
    for fault, cure in (
        (("kill", killed), ("start", killed)),
        (("network", "disconnect", network, cut_off), ("network", "connect", network, cut_off)),
    ):
        for command, devices in ((fault, bed.count - 1), (cure, bed.count)):
            print("docker", *command)
            docker(*command)
            bed.wait_for_rounds(devices)
    for service in ("gateway-1", "broker") * bed.gateways:
        print("docker kill", service)
        docker("kill", *bed.containers(service))
        if service == "broker":
            docker("start", *bed.containers(service))
        bed.wait_for_rounds(bed.count)
    inspect_containers(bed)
    print("docker kill", bed.server)
    bed.follow()
    docker("kill", bed.server)
    bed.up(max(rounds, len(bed.records) + 2 * ROUNDS_PER_FAULT), "--no-deps", bed.services[0])


def judge(bed: Testbed, folder: Path) -> None:
    bed.wait(
        "the run to end",
        lambda: all(state["Status"] == "exited" for state in bed.states().values()),
        while_training=True,
    )
    if failed := [name for name, state in bed.states().items() if state["ExitCode"]]:
        raise Failure(f"These did not exit with 0: {', '.join(failed)}.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    docker("cp", f"{bed.server}:/state/run", folder)
    records = parse_records((folder / "metrics.jsonl").read_text())
    if [record["round"] for record in records] != list(range(1, len(records) + 1)):
        raise Failure("A round is missing from metrics.jsonl, or is there twice.")
    # A round that was trained again has a new time. Resuming may add scores to the last one.
    if [r["time"] for r in records[: len(bed.records)]] != [r["time"] for r in bed.records]:
        raise Failure("A round that the server had reported was lost.")
    with tempfile.TemporaryDirectory() as scratch:
        docker("cp", f"{bed.server}:/data/task.flare", pack := Path(scratch, "task.flare"))
        for device in bed.devices:
            docker("cp", f"{device}:/state/packs", fetched := Path(scratch, f"{device}-packs"))
            if [file.read_bytes() for file in fetched.glob("*.flare")] != [pack.read_bytes()]:
                raise Failure(f"{device} has not fetched the task's pack.")
            docker("cp", f"{device}:/state/model.safetensors", copy := Path(scratch, device))
            if weights_in(copy) != weights_in(folder / "model.safetensors"):
                raise Failure(f"{device} does not hold the server's final model.")
    accuracy, updates = records[-1]["metrics"]["accuracy"], sum(r["devices"] for r in records)
    up, down = (sum(r[key] for r in records) / updates for key in ("up_bytes", "down_bytes"))
    print(
        f"Accuracy {accuracy:.1%} after {len(records)} rounds. All {bed.count} devices hold the "
        f"server's pack and model, bit for bit.\nPayload per update: {up:.0f} B up, "
        f"{down:.0f} B down. The run's folder is {folder}."
    )
    if accuracy < TARGET_ACCURACY:
        raise Failure(f"That is short of {TARGET_ACCURACY:.0%}. Try more ROUNDS.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=os.environ.get("DEVICES") or 5)
    parser.add_argument("--rounds", type=int, default=os.environ.get("ROUNDS") or 200)
    parser.add_argument(
        "--faults",
        action="store_true",
        help="kill a device, cut one off the network, then kill and restart the server",
    )
    parser.add_argument(
        "--gateways", action="store_true", help="behind HAProxy, two gateways and NATS"
    )
    options = parser.parse_args()
    if options.devices < 1 + options.faults or options.rounds < 1:
        parser.error("it takes one round and one device at least, and two devices with --faults")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    bed = Testbed(options.devices, options.gateways)
    bed.compose("build")
    try:
        if options.faults:
            train_through_faults(bed, options.rounds)
        else:
            bed.up(options.rounds)
        judge(bed, Path("runs", time.strftime("testbed-%Y%m%d-%H%M%S")))
    except Failure:
        bed.compose("logs", "--no-color", "--tail=40", check=False)
        raise
    finally:
        bed.compose("down", "--volumes", "--timeout=2", check=False)


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"Error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
