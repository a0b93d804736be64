"""What a release has stored opens in every later one.

Each archive here was written by `python -m tests.stored.test_stored_formats FILE` in the release
that it is named after. Its fleet has never served anyone, so its keys are no secret.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from flare_client.link.identity import Identity
from flare_common.protocol.invite import read_invite
from flare_server.fleet.register import Fleet
from flare_server.status.reading import RunReader
from rigs.rig import Rig

SETTINGS = {"uplink": "32B", "task": {"width": 8}, "eval_every": 5}


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name
)
def test_a_run_its_devices_and_their_fleet_carry_on(archive, tmp_path, caplog):
    with tarfile.open(archive) as stored:
        stored.extractall(tmp_path, filter="data")
    expected = load_file(tmp_path / "expected.safetensors")
    status = RunReader(tmp_path / "run").read()
    assert [device["updates"] for device in status["devices"]] == [7, 7]
    assert status["device_states"] == {"connected at the end": 2}
    with Rig(tmp_path, devices=2) as rig:
        rig.serve(nodes=[], rounds=9, **SETTINGS)
        assert rig.run.round == 7
        assert rig.run.model.replica.values.equal(expected["model"])
        assert rig.run.model.aggregator.residual.any()
        rig.connect(0)
        rig.until(lambda: rig.devices[0].run is not None)
        assert rig.devices[0].run.residual.values.equal(expected["residual"])
        rig.connect(1)
        assert [line["round"] for line in rig.until().records()] == [*range(1, 10)]
        assert not any(map(rig.blocks_sent, range(2)))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    fleet = Fleet(tmp_path / "fleet")
    fleet.admit(Identity(tmp_path / "device-0", None, insecure=False).secret, "enrolled", b"")
    fleet.admit(bytes(range(16)), "newcomer", read_invite(tmp_path / "invite.txt").token)
    assert [device.name for device in fleet.devices()] == ["enrolled", "newcomer"]
    fleet.relabel("enrolled", ["canary"])
    assert [device.labels for device in Fleet(tmp_path / "fleet").devices()] == [("canary",), ()]


def write_archive(path):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Rig(folder, devices=2) as rig:
            rig.serve(**SETTINGS).until(7)
            for device in rig.devices.values():
                device.save()
            model, residual = rig.run.model.replica.values, rig.devices[0].run.residual.values
            save_file({"model": model, "residual": residual}, folder / "expected.safetensors")
        fleet, invite = Fleet(folder / "fleet"), folder / "invite.txt"
        invite.write_text(fleet.invite(devices=2))
        identity = Identity(folder / "device-0", invite, insecure=False)
        fleet.admit(identity.secret, "enrolled", read_invite(invite).token)
        del fleet
        with tarfile.open(path, "w:xz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    write_archive(sys.argv[1])
