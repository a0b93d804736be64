import pytest

from flare_server.status.devices import Circumstances, assess
from rigs.made_up_run import BEGAN, device

NOW = BEGAN + 20
PACED = {"every": 1800}


@pytest.mark.parametrize(
    ("changes", "run", "state", "trouble"),
    [
        ({}, {}, "ready", False),
        ({"state": "training"}, {"live": False}, "connected at the end", False),
        ({"state": "failed"}, {}, "failing", True),
        ({"state": "offline"}, {}, "offline", True),
        ({"state": "revoked"}, {}, "revoked", False),
        ({"state": "revoked"}, {"complete": True}, "revoked", False),
        ({"state": "offline", "last_contact": NOW - 1900}, PACED, "resting", False),
        ({"state": "offline", "last_contact": NOW - 3000}, PACED, "offline", True),
        ({"state": "training", "errors": 1, "note": "once"}, {}, "training", False),
        ({"state": "training", "errors": 5, "note": "again", "counted": 5}, {}, "failing", True),
        ({"state": "training", "note": "on battery", "counted": 5}, {}, "sitting out", False),
        ({"state": "training", "counted": 5, "last_contact": NOW - 99}, {}, "silent", True),
        (
            {"state": "training", "counted": 5, "last_contact": NOW - 99},
            {"sample": 0.1},
            "training",
            False,
        ),
        ({"state": "training", "counted": 0, "updates": 0}, {}, "training", False),
        ({"seconds": 9}, {}, "slow", True),
        ({"seconds": 9}, PACED, "ready", False),
        ({"state": "catching up", "counted": 0}, {}, "catching up", False),
        ({"state": "finished", "errors": 1}, {"complete": True}, "finished", False),
        ({"state": "finished", "errors": 9, "updates": 0}, {"complete": True}, "failing", True),
        ({"state": "offline"}, PACED | {"complete": True}, "unfinished", True),
    ],
)
def test_a_device_among_sound_ones(changes, run, state, trouble):
    rows = assess([device(1), device(2), device(3, **changes)], Circumstances(10, NOW, **run))
    (row,) = (row for row in rows if row["id"] == 3)
    assert (row["state"], row["trouble"]) == (state, trouble)


def test_the_gravest_come_first_and_the_rest_in_natural_order():
    fleet = [device(10), device(9), device(11, state="offline"), device(12, state="failed")]
    assert [row["id"] for row in assess(fleet, Circumstances(10, NOW))] == [12, 11, 9, 10]
