import os
import subprocess

import pytest

from flare_client.check import checklist
from flare_client.options import Options
from flare_common.storage.files import owning
from flare_server.fleet.register import Fleet
from rigs.deployment import BIN, TINY_TASK, Deployment, free_port, wait_until


@pytest.fixture
def examine(tmp_path, capsys):
    def examine(**options):
        code = checklist.examine(Options(**{"state": tmp_path / "state"} | options))
        lines = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
        return code, {(verdict, subject): text for verdict, subject, text in lines}

    return examine


def task_with(folder, code):
    path = folder / "changed.py"
    path.write_text(f"{TINY_TASK.read_text()}\n{code}\n")
    return str(path)


def test_a_sound_device_passes_and_its_saved_state_is_left_alone(examine, tmp_path):
    saved = tmp_path / "state" / "run.safetensors"
    saved.parent.mkdir()
    saved.write_bytes(b"the real run")
    code, said = examine(task=str(TINY_TASK), export=tmp_path / "model.safetensors", only_if="true")
    assert code == 0
    passed = {subject for verdict, subject in said if verdict == "ok"}
    assert passed == {"torch", "state", "task", "disk", "memory", "export", "only-if"}
    assert "771 weights on 200 examples" in said["ok", "task"]
    assert [p for p in tmp_path.rglob("*") if p.is_file() and p.name not in ("lock", "secret")] == [
        saved
    ]
    assert saved.read_bytes() == b"the real run"


def test_bytes_a_day_follow_the_saving_interval(examine):
    _, said = examine(task=str(TINY_TASK), save_every="1d")
    size = said["ok", "disk"].removeprefix("A save writes ").partition(":")[0]
    assert said["ok", "disk"].endswith(f"at most {size} a day.")
    assert float(size.removesuffix(" kB")) * 1000 > 2 * 4 * 771


def test_sitting_out_is_no_failure(examine, tmp_path):
    code, said = examine(
        task=task_with(tmp_path, "def train_data(site): return []"), only_if="false"
    )
    assert code == 0
    assert "no examples" in said["note", "task"]
    assert "exited with 1" in said["note", "only-if"]


def test_each_failure_is_named_and_the_rest_goes_on(examine, tmp_path):
    code, said = examine(
        server=f"127.0.0.1:{free_port()}",
        insecure=True,
        task=task_with(tmp_path, "def train_data(site): raise KeyError('label')"),
        export=tmp_path,
    )
    assert code == 2
    assert "connection refused" in said["FAIL", "server"]
    assert "KeyError('label')" in said["FAIL", "task"]
    assert "is a folder" in said["FAIL", "export"]


def test_an_absent_server_alone_is_worth_a_retry(examine):
    assert examine(server=f"127.0.0.1:{free_port()}", insecure=True)[0] == 1


def test_a_state_folder_that_cannot_be_used(examine, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot use" in examine(state=tmp_path / "file" / "state")[1]["FAIL", "state"]
    with owning(tmp_path / "state"):
        assert "Another process" in examine()[1]["FAIL", "state"]


def test_an_app_must_load(examine):
    assert "cannot be loaded" in examine(app="no_such_module:app")[1]["FAIL", "task"]


def test_too_little_memory(examine, monkeypatch):
    real = checklist._kernel_bytes
    monkeypatch.setattr(
        checklist,
        "_kernel_bytes",
        lambda file, key: 10**6 if file == "meminfo" else real(file, key),
    )
    code, said = examine(task=str(TINY_TASK))
    assert code == 2
    assert "1 MB is free" in said["FAIL", "memory"]


def test_wrong_arithmetic(examine, monkeypatch):
    import torch

    real = torch.conv2d
    monkeypatch.setattr(torch, "conv2d", lambda x, w: real(x, w) * x.element_size())
    assert "wrong gradients" in examine()[1]["FAIL", "torch"]


@pytest.mark.parametrize(
    ("torch_source", "expected"),
    [
        ("import signal; signal.raise_signal(signal.SIGILL)", "this processor lacks"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", "when memory ends"),
        ("raise OSError('libcudnn.so is missing')", "does not load: libcudnn.so"),
    ],
)
def test_a_torch_that_cannot_start_is_explained(tmp_path, torch_source, expected):
    (tmp_path / "torch.py").write_text(torch_source)
    done = subprocess.run(
        [BIN / "flare-client", "check"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert expected in done.stdout


def test_against_a_real_server(examine, tmp_path):
    with Deployment(tmp_path / "fleet") as fleet:
        fleet.server("--set", "task.width=8")
        wait_until(lambda: "Listening" in fleet.log("server"))
        assert "not enrolled" in examine(server=fleet.address)[1]["FAIL", "server"]

        # Flags count on both sides of the word, and the model is built with the server's settings.
        done = fleet.command(
            "flare-client",
            *("--server", fleet.address, "--state", tmp_path / "state", "--name", "porch"),
            *("check", "--invite", fleet.invite, "--task", TINY_TASK),
        )
        assert "195 weights" in done.stdout

        other = task_with(tmp_path, "def model(site): return nn.Linear(FEATURES, 3)")
        _, said = examine(server=fleet.address, task=other, name="porch")
        assert ("ok", "server") in said
        assert "differs from the server's" in said["FAIL", "task"]

        (foreign := tmp_path / "foreign.txt").write_text(Fleet(tmp_path / "foreign").invite())
        code, said = examine(server=fleet.address, invite=foreign)
        assert (code, "not the one in" in said["FAIL", "server"]) == (2, True)

        fleet.command("flare-server", "revoke", "porch", "--fleet", fleet.fleet)
        assert "revoked" in examine(server=fleet.address)[1]["FAIL", "server"]
        assert fleet.records() == []
