import inspect
import tomllib
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict

from flare_client import client_app
from flare_common.errors import FlareError
from flare_server import cli, server_app
from rigs.deployment import TINY_TASK, records
from rigs.memory_grid import MemoryGrid

PROJECT = Path(__file__).parents[2] / "flower-app" / "pyproject.toml"
DECLARED = tomllib.loads(PROJECT.read_text())["tool"]["flwr"]["app"]["config"]


def run_app(folder, **config):
    given = {"task": str(TINY_TASK), "run": str(folder / "run"), "listen": "off", "status": "off"}
    grid = MemoryGrid(client_app.app, folder, nodes=1, task=str(TINY_TASK))
    server_app.app(grid, Context(1, 1, {}, RecordDict(), DECLARED | given | config))


def test_the_run_config_has_a_key_for_each_flag_of_the_command():
    renamed = {"folder": "run", "assignments": "set", "status_names": "status-name"}
    flags = {*inspect.signature(cli.run_server).parameters} - {"context", "certificate"}
    assert {renamed.get(flag, flag).replace("_", "-") for flag in flags} == DECLARED.keys()


def test_the_run_config_sets_the_run(tmp_path):
    run_app(tmp_path, rounds=2, uplink="32B", set="eval-every=2 task.width=8")
    first, second = records(tmp_path / "run")
    assert 0 < first["up_bytes"] <= 32
    assert "metrics" not in first and "metrics" in second


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"task": ""}, "no task"),
        ({"run": ""}, "no run"),
        ({"broker": "nats://broker.invalid"}, "needs a login"),
        ({"label": "canary"}, "Only invited devices have labels"),
        ({"insecure": "false"}, "true or false"),
        ({"threads": "two"}, "whole number"),
        ({"threads": 10**5000}, "whole number"),
        ({"rounds": 10**5000}, "no setting can be"),
        ({"uplink": 100}, "with a unit"),
        ({"set": "stpes=3"}, "Did you mean 'steps'"),
        ({"set": "a='"}, "quotation"),
    ],
)
def test_a_slip_in_the_run_config_is_named(tmp_path, config, complaint):
    with pytest.raises(FlareError, match=complaint):
        run_app(tmp_path, **config)
