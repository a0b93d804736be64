"""A simulation that is killed and resumed ends with the undisturbed run's bits."""

import signal
import subprocess
from dataclasses import replace

import pytest

from flare_client.rounds.device import Device
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab import simulation
from rigs import personal_task
from rigs.deployment import BIN, TINY_TASK, records, same_weights, wait_until


class Killed(BaseException):
    pass


def ends_alike(first, second):
    losses = [[line["train_loss"] for line in records(run)] for run in (first, second)]
    models = (run / "model.safetensors" for run in (first, second))
    return losses[0] == losses[1] and same_weights(*models)


@pytest.mark.parametrize("algorithm", ["flare", "fedavg", "ef21"])
@pytest.mark.parametrize(("dying", "calls"), [("answer", 23), ("answer", 31), ("save", 5)])
def test_kills_among_the_answers_or_the_saves(algorithm, dying, calls, tmp_path, monkeypatch):
    def run(folder):
        simulation.simulate(task, folder, settings, 3, presence=0.7)

    def mortal(*arguments):
        made.append(None)
        if len(made) in (calls, 2 * calls, 3 * calls):
            raise Killed
        return living(*arguments)

    task = replace(load_task(personal_task.__file__), validation_data=None)
    settings = Settings(rounds=24, algorithm=algorithm, uplink="40B")
    run(tmp_path / "whole")
    made, living, kills = [], getattr(Device, dying), 0
    monkeypatch.setattr(Device, dying, mortal)
    monkeypatch.setattr(simulation, "LONG_LOG", 0 if dying == "save" else 10**9)
    while True:
        try:
            run(tmp_path / "parts")
            break
        except Killed:
            kills += 1
            with next(tmp_path.rglob("parts/**/requests")).open("ab") as log:
                log.write(b"a record cut short by the kill")
    assert kills and ends_alike(tmp_path / "whole", tmp_path / "parts")


def test_a_real_kill(tmp_path, caplog):
    flags = ["--task", TINY_TASK, "--devices", "2", "--rounds", "100", "--threads", "1"]
    with subprocess.Popen(
        [BIN / "flare-lab", "simulate", "--run", tmp_path / "parts", *flags]
    ) as p:
        wait_until(lambda: len(records(tmp_path / "parts")) >= 20)
        p.kill()
    assert p.returncode == -signal.SIGKILL
    for name in ("parts", "whole"):
        simulation.simulate(load_task(str(TINY_TASK)), tmp_path / name, Settings(rounds=100), 2)
    assert ends_alike(tmp_path / "whole", tmp_path / "parts")
    assert "is lost" not in caplog.text
