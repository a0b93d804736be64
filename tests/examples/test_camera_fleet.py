import re

from rigs.deployment import records
from tests.examples.made_up_images import write_images
from tests.examples.shell import ROOT, shell


def test_the_fleet_learns_a_late_class_with_no_restart(tmp_path):
    write_images(tmp_path / "images", ["bird", "cat", "deer", "frog"], train=1200, test=10)
    script = ROOT / "examples/camera-fleet/rehearse.py"
    scale = "--cameras 2 --pixels 32 --early-rounds 8 --late-rounds 28"
    before, after = shell(f"python {script} images fleet {scale}", tmp_path).split("frog arrive")
    assert int(re.findall(r"frog (\d+)%", before)[-1]) <= 10
    assert min(map(int, re.findall(r"(\d+)%", after)[-4:])) >= 80
    assert "no process was restarted" in after
    assert max(record["devices"] for record in records(tmp_path / "fleet/run")) == 2
    assert "Passing over" in (tmp_path / "fleet/camera-0.log").read_text()
