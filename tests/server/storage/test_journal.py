import sqlite3
from contextlib import closing
from dataclasses import replace
from operator import attrgetter

from flare_server.storage.journal import DEVICE_COLUMNS, Journal, reading_journal
from flare_server.storage.roster import DeviceRecord, Draws


def test_each_field_of_a_device_is_stored_and_is_cleared_again(tmp_path):
    plain, fields_of = DeviceRecord(1, "identity"), attrgetter(*DEVICE_COLUMNS)
    with closing(Journal(tmp_path / "journal", durable=False)) as journal:
        for name in set(DEVICE_COLUMNS) - {"id"}:
            changed = replace(plain, **{name: Draws({3: 4}) if name == "draws" else 7})
            for device in (changed, plain):
                journal.save([device])
                assert [*map(fields_of, journal.devices())] == [fields_of(device)]


def test_format_1s_one_state_is_read_as_an_activity_or_an_outcome(tmp_path):
    Journal(path := tmp_path / "journal").close()
    with closing(sqlite3.connect(path)) as old:
        old.executescript(
            """DROP TABLE devices; CREATE TABLE devices (id PRIMARY KEY, identity, state);
            INSERT INTO devices
            VALUES (1, 'a', 'training'), (2, 'b', 'failed'), (3, 'c', 'revoked');
            PRAGMA user_version = 1"""
        )
    expected = [("training", ""), ("offline", "failing"), ("offline", "revoked")]
    for opened in (reading_journal, lambda path: closing(Journal(path))):
        with opened(path) as journal:
            assert [(device.activity, device.outcome) for device in journal.devices()] == expected
