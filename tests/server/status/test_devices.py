import pytest

from flare_server.status.census import Headcount
from flare_server.status.devices import Circumstances
from flare_server.storage.journal import journal_path, reading_journal
from rigs.made_up_run import BEGAN, device, write_run

NOW = BEGAN + 20
PACED = {"every": 1800}


@pytest.fixture
def assess(tmp_path):
    def assess(fleet, run):
        path = journal_path(write_run(tmp_path, devices=fleet))
        with reading_journal(path) as journal:
            return Headcount(journal, path).take(run).listed

    return assess


@pytest.mark.parametrize(
    ("changes", "run", "state", "trouble"),
    [
        ({}, {}, "ready", False),
        ({"activity": "training"}, {"live": False}, "connected at the end", False),
        ({"outcome": "failing"}, {}, "failing", True),
        ({"activity": "offline"}, {}, "offline", True),
        ({"outcome": "revoked"}, {}, "revoked", False),
        ({"outcome": "revoked"}, {"complete": True}, "revoked", False),
        ({"activity": "offline", "last_contact": NOW - 1900}, PACED, "resting", False),
        ({"activity": "offline", "last_contact": NOW - 3000}, PACED, "offline", True),
        ({"activity": "training", "errors": 1, "note": "once"}, {}, "training", False),
        (
            {
                "activity": "training",
                "outcome": "failing",
                "errors": 5,
                "note": "again",
                "counted": 5,
            },
            {},
            "failing",
            True,
        ),
        ({"activity": "training", "outcome": "sitting out"}, {}, "sitting out", False),
        ({"activity": "training", "counted": 5, "last_contact": NOW - 99}, {}, "silent", True),
        (
            {"activity": "training", "counted": 5, "last_contact": NOW - 99},
            {"sample": 0.1},
            "training",
            False,
        ),
        ({"activity": "training", "counted": 0, "updates": 0}, {}, "training", False),
        ({"seconds": 9}, {}, "slow", True),
        ({"seconds": 9, "late": True}, {}, "late", True),
        ({"suspicion": "misfit", "outcome": "finished"}, {"complete": True}, "suspect", True),
        ({"suspicion": "misfit", "outcome": "revoked"}, {}, "revoked", False),
        ({"odd_buffers": True}, {}, "suspect", True),
        ({"seconds": 9}, PACED, "ready", False),
        ({"activity": "catching up", "counted": 0}, {}, "catching up", False),
        ({"outcome": "finished", "errors": 1}, {"complete": True}, "finished", False),
        ({"outcome": "finished", "errors": 9, "updates": 0}, {"complete": True}, "failing", True),
        ({"activity": "offline"}, PACED | {"complete": True}, "unfinished", True),
    ],
)
def test_a_device_among_sound_ones(assess, changes, run, state, trouble):
    rows = assess([device(1), device(2), device(3, **changes)], Circumstances(10, NOW, **run))
    (row,) = (row for row in rows if row["id"] == 3)
    assert (row["state"], row["trouble"]) == (state, trouble)


def test_the_gravest_come_first_and_the_rest_in_natural_order(assess):
    fleet = [device(10), device(9), device(11, activity="offline"), device(12, outcome="failing")]
    assert [row["id"] for row in assess(fleet, Circumstances(10, NOW))] == [12, 11, 9, 10]
