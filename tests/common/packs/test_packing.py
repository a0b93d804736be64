import pytest
from typer.testing import CliRunner

from flare_common.errors import FlareError
from flare_common.packs.archive import Manifest, read_pack_file
from flare_common.packs.keys import read_public_key, write_new_key
from flare_common.packs.needs import check_needs
from flare_common.packs.packing import pack_task
from flare_server.cli import app

SOURCES = {
    "task.py": """
import json, numpy.linalg
from nets import build
from loose.tools import clean
try:
    import optional
except ImportError:
    pass
def test_data(site):
    import scoring, server_only
raise SystemExit("packing runs nothing")
""",
    "nets/__init__.py": "from .small import build",
    "nets/small.py": "import torch\nfrom . import blocks",
    "nets/blocks.py": "from . import small",
    "nets/unused.py": "import unused",
    "loose/tools.py": "import cv2",
    "scoring.py": "import pandas",
    "notes.py": "",
    "words/en.txt": "cat",
    "words/.secret": "",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in SOURCES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    write_new_key(tmp_path / "key")
    return tmp_path


def test_a_pack_holds_what_the_task_imports_and_names_what_it_always_needs(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for command in (
        "keygen new.key",
        "pack task.py --key new.key --output a.flare --include words --require peft>=0.17",
        "pack task.py --key new.key --output b.flare",
    ):
        assert CliRunner().invoke(app, command.split()).exit_code == 0
    trusted = [read_public_key(folder / "new.key.pub")]
    first, second = (read_pack_file(folder / f"{name}.flare", trusted) for name in "ab")
    assert {*SOURCES} - {*first.files} == {"nets/unused.py", "notes.py", "words/.secret"}
    assert first.manifest.imports == ("cv2", "numpy", "torch")
    assert first.manifest.requires == ("peft>=0.17",)
    assert second.manifest.serial > first.manifest.serial
    assert (folder / "new.key").stat().st_mode & 0o077 == 0


def test_slips_are_named(folder):
    task, key, output = folder / "task.py", folder / "key", folder / "task.flare"
    (folder / "bad.py").write_text("def model(")
    for cause, slip in {
        "exists": lambda: write_new_key(key),
        "not an Ed25519 public key": lambda: read_public_key(key),
        "not an Ed25519 private key": lambda: pack_task(task, folder / "key.pub", output, 1),
        "holds a private key": lambda: pack_task(task, key, output, 1, [key]),
        "outside the task's folder": lambda: pack_task(task, key, output, 1, [folder.parent]),
        "Cannot read": lambda: pack_task(task, key, output, 1, [folder / "absent"]),
        "not valid Python": lambda: pack_task(folder / "bad.py", key, output, 1),
        "no requirement": lambda: pack_task(task, key, output, 1, requires=["a b"]),
        "ends in .flare": lambda: pack_task(task, key, task, 1),
        "serial cannot be": lambda: pack_task(task, key, output, -1),
    }.items():
        with pytest.raises(FlareError, match=cause):
            slip()
    assert not output.exists()


def test_all_that_is_lacking_is_named_at_once():
    met = ["numpy>=1", "not-installed; python_version < '3'"]
    check_needs(Manifest(task="t.py", serial=0, imports=["numpy"], requires=met))
    wants = Manifest(task="t.py", serial=0, imports=["no_such"], requires=["numpy<1", "no-such"])
    with pytest.raises(FlareError, match=r"lacks: no_such, numpy<1 \(it has 2.*\), no-such\."):
        check_needs(wants)
