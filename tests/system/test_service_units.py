"""The units in deploy/ name real flags, and do not restart what a person must mend."""

import configparser
import subprocess
from pathlib import Path

import pytest

from rigs.deployment import BIN

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("flare-device.service", "device.toml"), ("flare-server@.service", "uplink")],
)
def test_a_misconfigured_service_is_not_restarted(name, complaint, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / name)
    command = unit["Service"]["ExecStart"].replace("/opt/flare/bin", str(BIN))
    for folder in ("/etc", "/var"):
        command = command.replace(f" {folder}", f" {tmp_path}{folder}")
    command = command.replace("$FLAGS", "--task mnist-cnn --uplink lots")
    done = subprocess.run(command.split(), capture_output=True, text=True)
    assert done.returncode == unit["Service"].getint("RestartPreventExitStatus")
    assert complaint in done.stderr
    assert "Usage" not in done.stderr
