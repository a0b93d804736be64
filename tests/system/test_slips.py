"""What goes wrong around a restart: a forgotten flag, an old backup, a disk that is late."""

import shutil

import pytest

from rigs.deployment import TINY_TASK, Deployment, wait_until


def test_a_run_resumed_without_its_flag_from_an_old_fleet_keeps_both_verdicts(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "account"))
    with Deployment(tmp_path) as fleet:
        server = fleet.server("--min-devices", 2, "--every", "50ms")
        good, stolen = (fleet.device(index, 2) for index in range(2))
        fleet.wait_for_round(2)
        backup = shutil.copytree(fleet.fleet, tmp_path / "backup")
        fleet.command("flare-server", "revoke", "device-1", "--fleet", fleet.fleet)
        assert stolen.wait(60) == 2
        fleet.wait_for_round(len(fleet.records()) + 3)
        server.terminate()
        assert server.wait(60) == 0

        shutil.copytree(backup, fleet.fleet, dirs_exist_ok=True)
        done = len(fleet.records())
        places = ["--task", TINY_TASK, "--run", fleet.run, "--listen", fleet.address]
        fleet.start("server", "flare-server", "run", *places, "--every", "50ms")
        assert fleet.device(1, 2).wait(60) == 2
        fleet.wait_for_round(done + 2)
        assert fleet.log("device-1").count("has been revoked") == 2
        assert good.poll() is None
        assert not (tmp_path / "account").exists()


@pytest.mark.parametrize("mount_point", [False, True])
def test_data_that_is_not_mounted_yet_is_worth_a_retry(tmp_path, mount_point):
    data, task = tmp_path / "mnt", tmp_path / "task.py"
    reads = "def model(site): return nn.Linear(FEATURES, int((site.data / 'classes').read_text()))"
    task.write_text(f"{TINY_TASK.read_text()}\n{reads}")
    if mount_point:
        data.mkdir()
    (tmp_path / "classes").write_text("3")
    with Deployment(tmp_path, task) as fleet:
        assert fleet.server("--data", data).wait(60) == 1
        fleet.server("--data", tmp_path)
        wait_until(fleet.listening)
        assert fleet.device(0, 1, "--data", data).wait(60) == 1
        for name in ("server", "device-0"):
            assert f"Error: --data {data}" in fleet.log(name)
            assert "Traceback" not in fleet.log(name)


def test_revoking_makes_no_fleet(tmp_path):
    done = Deployment(tmp_path).command(
        "flare-server", "revoke", "camera", "--fleet", tmp_path / "flete", check=False
    )
    assert (done.returncode, "no fleet in" in done.stderr) == (2, True)
    assert not (tmp_path / "flete").exists()
