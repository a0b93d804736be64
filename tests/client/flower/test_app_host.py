import subprocess
import sys

import pytest

from flare_client.flower.app_host import load_app
from flare_common.errors import FlareError


@pytest.mark.parametrize(
    ("reference", "complaint"),
    [
        ("rigs.tiny_app", "MODULE:ATTR"),
        ("rigs/tiny_app.py:app", "MODULE:ATTR"),
        ("no_such_app:app", "app's folder"),
        ("rigs.tiny_app:network", "no ClientApp"),
    ],
)
def test_a_wrong_app_is_explained(reference, complaint, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(FlareError, match=complaint):
        load_app(reference)


def test_a_plain_device_does_not_import_flower():
    code = "import sys, flare_client.main, flare_client.assembly; sys.exit('flwr' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
