from dataclasses import replace

import pytest

from flare_client.rounds.probation import Probation


@pytest.mark.parametrize(
    ("objection", "exported"),
    [(lambda round: "", True), (lambda round: "it is busy", True), (lambda round: 1 / 0, False)],
    ids=["trains", "sits out", "fails"],
)
def test_a_model_that_fails_only_here_does_not_replace_the_export(rig, objection, exported):
    export = rig.folder / "export.safetensors"
    device = rig.devices[0]
    rig.devices[0] = replace(device, export=export, objection=objection, probation=Probation())
    assert rig.serve(rounds=3).until().run.round == 3
    rig.devices[0].close()
    assert export.exists() == exported
