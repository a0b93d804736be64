"""A private run of a pack under a plan, as a release stored it, carries on in every later one.

Each archive in private-pack/ was written by `python -m tests.stored.test_private_pack FILE` in the
release that it is named after.
"""

import sys
import tarfile
import tempfile
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from flare_client.link.allowance import Allowance
from flare_client.options import Options
from flare_client.packs.shelf import Shelf
from flare_client.packs.supervisor import Supervisor
from flare_client.privacy.ledger import Ledger
from flare_client.privacy.protecting import LEDGER
from flare_common.errors import FlareError
from flare_common.packs.keys import read_public_key, write_new_key
from flare_common.packs.packing import pack_task
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.task import load_task
from rigs.deployment import TINY_TASK
from rigs.privacy import repeatable_secrets
from rigs.rig import Rig

SETTINGS = {"epsilon": 8, "rounds": 5, "steps": 2, "plan": "5MB", "task": {"width": 8}}
PLAN, SPENT, SERIAL, STORED_ROUND = 5_000_000, 30_000, 7, 3
ARCHIVES = sorted(Path(__file__).with_name("private-pack").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with tarfile.open(request.param) as stored:
        stored.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_run_resumes_with_what_it_had_spent(folder, caplog):
    def drawn():
        return sum(Ledger(folder / "device-0" / LEDGER, rig.run.brief.run).draws.values())

    expected = load_file(folder / "expected.safetensors")
    with repeatable_secrets(1), Rig(folder, 1, load_task(str(folder / "task.flare"))) as rig:
        rig.serve(nodes=[], **SETTINGS)
        assert rig.run.round == STORED_ROUND
        assert rig.run.model.replica.values.equal(expected["model"])
        # The first count of the examples, and then each round up to the one that was open.
        assert drawn() == 1 + (STORED_ROUND + 1) * SETTINGS["steps"]
        rig.connect(0)
        rig.until(lambda: rig.devices[0].run is not None)
        assert rig.devices[0].run.residual.values.equal(expected["residual"])
        lines = rig.until().records()
        assert drawn() == 1 + SETTINGS["rounds"] * SETTINGS["steps"]
        assert rig.holds_the_model(0) and not rig.blocks_sent(0)
    for key in ("epsilon", "planned_seconds"):
        figures = [line[key] for line in lines]
        assert len(figures) == SETTINGS["rounds"] and figures == sorted({*figures})
    assert 7 < lines[-1]["epsilon"] <= SETTINGS["epsilon"]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_device_keeps_its_traffic_count_and_its_pack(folder):
    state = folder / "device-0"
    allowance = Allowance(state, None, wall=lambda: 0)  # The count must not age with the archive.
    assert (allowance.plan, allowance.spent) == (PLAN, SPENT)
    shelf = Shelf(state, [read_public_key(folder / "key.pub")])
    offer = wire.Brief.FromString((shelf.folder / "brief").read_bytes()).pack
    with pytest.raises(FlareError, match=f"no newer than #{SERIAL}"):
        shelf.missing_from(wire.Offer(key=offer.key, serial=SERIAL - 1))
    assert shelf.missing_from(offer) is None
    assert shelf.take(offer)[0].data == (folder / "task.flare").read_bytes()


def write_archive(path):
    with tempfile.TemporaryDirectory() as name:
        folder, state = Path(name), Path(name, "device-0")
        public_key = write_new_key(key := folder / "key")
        (source := folder / "clouds.py").write_bytes(TINY_TASK.read_bytes())
        pack = pack_task(source, key, folder / "task.flare", SERIAL)
        key.unlink()
        source.unlink()
        with Rig(folder, 1, load_task(str(folder / "task.flare"))) as rig:
            device = rig.serve(**SETTINGS).until(STORED_ROUND).devices[0]
            rig.until(lambda: device.run.residual.trained > STORED_ROUND)
            device.save()
            model, residual = rig.run.model.replica.values, device.run.residual.values
            save_file({"model": model, "residual": residual}, folder / "expected.safetensors")
        options = Options(server="localhost", state=state, trust=public_key)  # It is never dialled.
        supervisor = Supervisor(options, threading.Event())
        for job in ({"brief": rig.run.brief}, {"pack_part": {"data": pack.data}}):
            assert not supervisor.answer(wire.Request(**job).SerializeToString()).fatal
        supervisor.close()
        allowance = Allowance(state, None)
        allowance.follow(PLAN, SPENT)
        allowance.save()
        with tarfile.open(path, "w:xz") as archive:
            archive.add(folder, ".", filter=lambda it: None if "__pycache__" in it.name else it)


if __name__ == "__main__":
    write_archive(sys.argv[1])
