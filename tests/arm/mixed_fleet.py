"""An emulated Arm device beside an x86 device and server. tests/arm/run sets the stage."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

from flare_common.console.units import format_size
from flare_lab.digits import write_digits
from rigs.deployment import Deployment, wait_until

MEMORY_LIMIT = 700e6
"""What a 1 GB Pi has to spare beside its system and video memory, at a cautious guess."""
PYTHON = ["/qemu", "-cpu", "cortex-a72", "/opt/flare/bin/python"]


def on_arm(root, *arguments):
    return subprocess.Popen(
        [
            shutil.which("chroot"),
            root,
            *PYTHON,
            "/opt/flare/bin/flare-client",
            *map(str, arguments),
        ],
        env={"PATH": "/usr/bin", "HOME": "/root"},
    )


def bits(path):
    return {name: tensor.tobytes() for name, tensor in load_file(path).items()}


def disk_use(path):
    return int(subprocess.check_output(["du", "-s", "-B1", path]).split()[0])


def main(root, rounds):
    shutil.copy(shutil.which("qemu-aarch64-static"), root / "qemu")
    with (
        tempfile.TemporaryDirectory(dir=root / "tmp") as scratch,
        Deployment(folder := Path(scratch), task="mnist-cnn") as fleet,
    ):
        write_digits(folder)
        inside = "/" / folder.relative_to(root)
        flags = [
            *("--server", fleet.address, "--invite", inside / "invite.txt", "--name", "arm"),
            *("--data", inside, "--partition", "1/2", "--state", inside / "arm", "--threads", 1),
            *("--export", inside / "arm.safetensors"),
        ]
        server = fleet.server(
            *("--data", folder, "--rounds", rounds, "--min-devices", 2, "--status", "off"),
            *("--set", "deadline=20m"),
        )
        wait_until(lambda: "Listening" in fleet.log("server"))
        fleet.processes.append(check := on_arm(root, "check", *flags))
        assert check.wait(3600) == 0, "flare-client check failed"

        x86 = fleet.device(0, 2, "--data", folder, "--export", folder / "x86.safetensors")
        fleet.processes.append(arm := on_arm(root, *flags))
        _, status, usage = os.wait4(arm.pid, 0)
        assert status == 0, "the Arm device failed"
        assert (server.wait(120), x86.wait(120)) == (0, 0)

        assert [record["devices"] for record in fleet.records()] == [2] * rounds
        sent_down = fleet.records()[0]["down_bytes"]
        assert sent_down < 5000, "a device could not build the first model from its seed"
        model = bits(fleet.run / "model.safetensors")
        assert bits(folder / "arm.safetensors") == model, "the Arm device's model differs"
        assert bits(folder / "x86.safetensors") == model, "the x86 device's model differs"
        peak, saved = usage.ru_maxrss * 1024, (folder / "arm" / "run.safetensors").stat().st_size
        print(f"After {rounds} rounds of both devices, the three models match bit for bit.")
        print(f"Weights downloaded to join: {format_size(sent_down)}")
        print(f"Install: {format_size(disk_use(root / 'opt/flare'))}")
        print(f"Peak memory, with the emulator's own: {format_size(peak)}")
        print(f"One save: {format_size(saved)}; every 10 minutes, {format_size(144 * saved)} a day")
        assert peak < MEMORY_LIMIT, "too much memory for a 1 GB Pi"


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
