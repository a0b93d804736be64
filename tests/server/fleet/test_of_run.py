import shutil

import pytest

from flare_common.errors import FlareError, TransientError
from flare_common.protocol.invite import parse_invite
from flare_server.fleet.of_run import FILE, fleet_of_run
from flare_server.fleet.register import Fleet, Refused, identity_of, usual_folder

SECRET = bytes(16)
MET = {identity_of(SECRET): False, "node:7": False}


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "account"))
    return tmp_path / "state"


@pytest.fixture
def fleet(state, tmp_path):
    return fleet_of_run(state, tmp_path / "fleet", False, {})


def test_a_run_finds_its_fleet_unasked_and_follows_when_it_moves(state, fleet, tmp_path):
    assert fleet_of_run(state, None, False, MET).authority == fleet.authority
    moved = fleet.folder.rename(tmp_path / "moved")
    with pytest.raises(TransientError, match="no longer in"):
        fleet_of_run(state, None, False, MET)
    assert not fleet.folder.exists()
    fleet_of_run(state, moved, False, MET)
    assert fleet_of_run(state, None, False, MET).folder == moved
    assert not usual_folder().exists()


def test_another_fleet_or_none_is_refused_until_the_note_is_deleted(state, fleet, tmp_path):
    other = Fleet(tmp_path / "other").folder
    for folder in (other, tmp_path / "flete"):
        with pytest.raises(FlareError, match=f"last in {fleet.folder}") as caught:
            fleet_of_run(state, folder, False, MET)
        assert caught.value.exit_code == 2
    assert not (tmp_path / "flete").exists()
    with pytest.raises(FlareError, match="leave out --insecure"):
        fleet_of_run(state, None, True, MET)
    (state / FILE).unlink()
    assert fleet_of_run(state, other, False, MET).folder == other


def test_a_run_that_has_met_no_device_may_take_another_fleet(state, fleet, tmp_path):
    assert fleet_of_run(state, tmp_path / "other", False, {}).authority != fleet.authority


def test_a_run_with_no_note_tells_its_fleet_by_the_devices(state):
    with pytest.raises(FlareError, match="Name theirs with --fleet"):
        fleet_of_run(state, None, False, MET)
    assert not usual_folder().exists()
    usual = Fleet()
    with pytest.raises(FlareError, match="Name theirs with --fleet"):
        fleet_of_run(state, None, False, MET)
    usual.admit(SECRET, "a", parse_invite(usual.invite()).token)
    assert fleet_of_run(state, None, False, MET).authority == usual.authority


@pytest.mark.parametrize("enrolled_before_backup", [True, False])
def test_a_restored_fleet_brings_no_revoked_device_back(
    state, fleet, tmp_path, enrolled_before_backup
):
    token = parse_invite(fleet.invite(None)).token
    if enrolled_before_backup:
        fleet.admit(SECRET, "stolen", token)
    backup = shutil.copytree(fleet.folder, tmp_path / "backup")
    fleet.admit(SECRET, "stolen", token)
    fleet.revoke("stolen")
    shutil.copytree(backup, fleet.folder, dirs_exist_ok=True)
    fleet_of_run(state, None, False, {identity_of(SECRET): True})
    with pytest.raises(Refused, match="revoked"):
        Fleet(fleet.folder).admit(SECRET, "stolen", token)


def test_a_damaged_note_is_named(state, fleet):
    (state / FILE).write_text("[")
    with pytest.raises(FlareError, match="Delete it"):
        fleet_of_run(state, None, False, MET)
