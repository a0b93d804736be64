"""A `mnist-cnn` device's memory and start-up, in a container with a limit and no swap.

    .venv/bin/python -m benchmarks.small_device --data DIR [--limit BYTES] [CASE ...]

It needs Docker on Linux and the image `flare-device`, which `make testbed` builds. The image's
flare-fl is replaced with this tree's. "plain" is the floor: the same model and data in a bare
loop. Private memory is what the kernel cannot drop. The rest is libraries, which it reads again.
"""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from flare_common.packs.packing import pack_task
from rigs.deployment import wait_until
from rigs.packs import Field

ROOT = Path(__file__).parents[1]
PACKAGES = ("client", "common", "tasks")
ROUNDS = 100
PLAIN = f"""
import numpy as np, torch
from torch import nn
def read(name, start, size):
    return torch.tensor(np.fromfile("/data/MNIST/raw/train-" + name, np.uint8, size, offset=start))
images = read("images-idx3-ubyte", 16, 6000 * 784).view(-1, 1, 28, 28)
labels = read("labels-idx1-ubyte", 8, 6000).long()
model = nn.Sequential(
    nn.Conv2d(1, 32, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(32, 64, 5), nn.MaxPool2d(2),
    nn.ReLU(), nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10),
)
for step in range(4 * {ROUNDS}):
    rows = torch.randint(6000, (32,))
    model.zero_grad()
    nn.functional.cross_entropy(model(images[rows] / 255), labels[rows]).backward()
    for weights in model.parameters():  # torch.optim would import the compiler.
        weights.data.add_(weights.grad, alpha=-0.1)
    if step == 3:
        print("Round 1", flush=True)
"""


def docker(*arguments):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return (done.stdout + done.stderr).strip()


def watch(case, container, trained):
    """Samples the container's processes until they end."""
    first = psutil.Process(int(docker("inspect", "--format={{.State.Pid}}", container)))
    private, resident, seconds, start_up = 0, 0, {}, None
    with suppress(psutil.NoSuchProcess):
        while first.status() != psutil.STATUS_ZOMBIE:
            processes = [first, *first.children(recursive=True)]
            sizes = [process.memory_info() for process in processes]
            private = max(private, sum(size.rss - size.shared for size in sizes))
            resident = max(resident, sum(size.rss for size in sizes))
            seconds |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
            if start_up is None and trained():
                start_up = sum(seconds.values())
            time.sleep(0.05)
    code = docker("wait", container)
    killed = docker("inspect", "--format={{.State.OOMKilled}}", container) == "true"
    if code != "0" or killed:
        print(docker("logs", "--tail=10", container))
    print(
        f"{case}: exit {code}, {'' if killed else 'not '}killed for memory; "
        f"peak {private / 1e6:.0f} MB private, {resident / 1e6:.0f} MB resident; processor time "
        f"{start_up or 0:.2f} s to round 1, {sum(seconds.values()):.1f} s in all"
    )


def measure(case, data, limit, field):
    mounts = [f"{data}:/data:ro", f"{field.folder}:/field"]
    mounts += [f"{ROOT / name}:/tree/{name}:ro" for name in PACKAGES]
    path = ":".join(f"/tree/{name}" for name in PACKAGES)
    run = ["run", "--detach", "--network=host", "--no-healthcheck", f"--user={os.getuid()}"]
    run += [f"--memory={limit}", f"--memory-swap={limit}", "--env=OMP_NUM_THREADS=1"]
    run += [f"--env=PYTHONPATH={path}", *(f"--volume={mount}" for mount in mounts)]
    python = [*run, "--entrypoint=python", "flare-device"]
    if case == "plain":
        container = docker(*python, "-c", PLAIN)
    else:
        flags = ["--server", field.address, "--invite", "/field/invite.txt", "--data", "/data"]
        flags += ["--state", "/field/state", "--export", "/field/model.safetensors"]
        field.task = "mnist-cnn"
        if case == "pack":
            field.task = field.folder / "task.flare"
            pack_task(ROOT / "tasks/flare_tasks/mnist_cnn.py", field.key, field.task, 1)
            flags += ["--trust", f"/field/{field.public_key.name}"]
        few = "--set", "task.test_examples=1000", "--set", f"eval_every={ROUNDS}"
        field.server("--rounds", ROUNDS, "--data", data, "--status", "off", *few)
        wait_until(field.listening)
        container = docker(*python, "-m", "flare_client", *flags)
    try:
        watch(case, container, lambda: "Round " in docker("logs", container))
    finally:
        docker("rm", "--force", "--volumes", container)
    if last := field.records()[-1:]:
        print(f"  round {last[0]['round']}, {last[0].get('metrics')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="of plain, installed, pack")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds MNIST/")
    parser.add_argument("--limit", type=int, default=256_000_000)
    flags = parser.parse_args()
    for case in flags.cases or ("plain", "installed", "pack"):
        with tempfile.TemporaryDirectory() as folder, Field(Path(folder)) as field:
            measure(case, flags.data.absolute(), flags.limit, field)


if __name__ == "__main__":
    main()
