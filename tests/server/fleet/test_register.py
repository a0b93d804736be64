import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from flare_common.errors import FlareError
from flare_common.protocol.invite import parse_invite
from flare_server.fleet.certificates import new_certificate
from flare_server.fleet.register import Fleet, Refused, identity_of

A, B, C = (bytes([n]) * 16 for n in b"abc")


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path / "fleet")


def token(fleet, *arguments):
    return parse_invite(fleet.invite(*arguments)).token


def test_processes_that_start_together_share_one_authority(tmp_path):
    code = "import sys, pathlib, flare_server.fleet.register as f; print(flush=True); input();"
    code += "print(f.Fleet(pathlib.Path(sys.argv[1])).invite())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", code, tmp_path / "fleet"]
    processes = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert len({parse_invite(p.communicate()[0]).authority for p in processes}) == 1


def test_an_invite_admits_as_many_as_it_says_and_enrolling_twice_takes_one_place(fleet):
    two = token(fleet, 2)
    for secret in (A, A, B):
        fleet.admit(secret, "camera", two)
    with pytest.raises(Refused, match="invite used"):
        fleet.admit(C, "camera", two)
    fleet.admit(A, "renamed", b"")
    assert [device.name for device in fleet.devices()] == ["renamed", "camera"]


def test_expiry_stops_new_devices_only(fleet, monkeypatch):
    hour = token(fleet, None, 3600)
    fleet.admit(A, "a", hour)
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    fleet.admit(A, "a", hour)
    with pytest.raises(Refused, match="invite expired"):
        fleet.admit(B, "b", hour)


def test_revoking_by_name_identity_and_invite(fleet):
    invite = fleet.invite(None)
    for secret in (A, B):
        fleet.admit(secret, "twin", parse_invite(invite).token)
    with pytest.raises(FlareError, match=identity_of(B)):
        fleet.revoke("twin")
    with pytest.raises(FlareError, match="Did you mean 'twin'"):
        fleet.revoke("twim")
    fleet.revoke(identity_of(A).upper())
    assert fleet.revoke("twin").identity == identity_of(B)
    with pytest.raises(Refused, match="revoked"):
        fleet.admit(A, "twin", parse_invite(invite).token)
    fleet.revoke(invite)
    with pytest.raises(Refused, match="not invited"):
        fleet.admit(C, "c", parse_invite(invite).token)


def test_secrets_are_hashed_and_private(fleet):
    secret_token = token(fleet)
    fleet.admit(A, "a", secret_token)
    (file,) = fleet.folder.iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    assert A not in file.read_bytes()
    assert secret_token not in file.read_bytes()


def test_a_new_fleet_and_each_change_to_it_wait_for_the_disk(tmp_path, monkeypatch):
    flushed, modes, connect = [], [], sqlite3.connect

    class Watched(sqlite3.Connection):
        def close(self):
            modes.extend(self.execute("PRAGMA synchronous").fetchone())
            super().close()

    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino))
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Watched))
    fleet = Fleet(tmp_path / "new" / "fleet")
    fleet.admit(A, "a", token(fleet))
    fleet.revoke("a")
    assert {*flushed} == {folder.stat().st_ino for folder in (tmp_path, tmp_path / "new")}
    assert {*modes} == {3}  # EXTRA: SQLite flushes the folder too, after it deletes its journal.


def test_the_register_is_bounded(fleet, monkeypatch):
    monkeypatch.setattr("flare_server.fleet.register.MAX_DEVICES", 1)
    fleet.admit(A, "a", token(fleet))
    with pytest.raises(Refused, match="full"):
        fleet.admit(B, "b", token(fleet))


def test_a_newer_or_damaged_fleet_is_refused(fleet):
    with closing(sqlite3.connect(fleet.folder / "fleet.db")) as db:
        db.execute("PRAGMA user_version = 9")
    with pytest.raises(FlareError, match="format 9"):
        Fleet(fleet.folder)
    (fleet.folder / "fleet.db").write_bytes(b"x" * 5000)
    with pytest.raises(FlareError, match="damaged"):
        Fleet(fleet.folder)


def test_an_operators_certificate_is_checked(fleet, tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    with pytest.raises(FlareError, match="Cannot read"):
        fleet.use_certificate(cert, key)
    cert.write_bytes(new_certificate()[0])
    key.write_bytes(new_certificate()[1])
    for pair, cause in [
        ((cert, key), "not the key"),
        ((key, key), "no cert"),
        ((cert, cert), "no usable"),
    ]:
        with pytest.raises(FlareError, match=cause):
            fleet.use_certificate(*pair)
