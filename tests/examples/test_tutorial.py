"""docs/guides/your-model.md, run as it is written."""

import re

from rigs.deployment import free_port, records
from tests.examples.shell import ROOT, shell


def test_the_tutorial_s_own_code_and_commands(tmp_path):
    page = (ROOT / "docs/guides/your-model.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    output = shell(commands.replace(":9092", f":{free_port()}"), tmp_path)
    simulated, deployed = (records(tmp_path / "runs" / run) for run in ("rehearsal", "first"))
    assert len(simulated) == len(deployed) == 100
    assert simulated[-1]["metrics"]["accuracy"] > 0.85
    assert deployed[-1]["metrics"]["accuracy"] > 0.85
    assert deployed[0]["devices"] == 2
    assert output.splitlines()[-2:] == [f"accuracy {deployed[-1]['metrics']['accuracy']:.4f}"] * 2
