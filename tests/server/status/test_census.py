"""A very large fleet is counted without being listed, which must agree with the whole list."""

import random
from typing import get_args

import pytest

from flare_server.status import census
from flare_server.status.census import Headcount
from flare_server.status.devices import Circumstances
from flare_server.status.reading import RunReader
from flare_server.status.text import as_text
from flare_server.storage.journal import journal_path, reading_journal
from flare_server.storage.roster import Activity, Outcome
from rigs.made_up_run import BEGAN, device, write_large_run, write_run


@pytest.mark.parametrize("seed", range(12))
def test_the_counts_are_those_of_the_whole_list(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(census, "MOST_LISTED", 10)
    rng = random.Random(seed)
    fields = {
        "activity": get_args(Activity),
        "outcome": (*get_args(Outcome), *[""] * 8),
        "suspicion": ("noise", *[""] * 9),
        "last_contact": (BEGAN, BEGAN - 100, BEGAN - 5000),
        "seconds": (0.5, 0.5, 0.5, 9, 900),
        "counted": (0, 99),
        "updates": (0, 3),
        "errors": (0, 2),
        "plan_bytes": (None, *range(9)),
    } | dict.fromkeys(("late", "odd_buffers", "other_task"), (True, *[False] * 9))
    fleet = [device(n, **{k: rng.choice(v) for k, v in fields.items()}) for n in range(1, 601)]
    every, sample = rng.choice([0, 600]), rng.choice([1, 0.5])
    run = Circumstances(100, BEGAN, seed == 0, every, sample, live=seed > 2, plan=100)
    path = journal_path(write_run(tmp_path, devices=fleet))
    with reading_journal(path) as journal:
        assert Headcount(journal, path).take(run) == Headcount(journal, path, True).take(run)


def test_a_large_fleet_is_counted_whole_and_listed_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(census, "MOST_LISTED", 100)
    monkeypatch.setattr(census, "LISTED_OF_MORE", 30)
    folder = write_large_run(tmp_path, 1000, 20, BEGAN)
    part, whole = RunReader(folder).read(), RunReader(folder, all_devices=True).read()
    assert (len(part["devices"]), len(whole["devices"])) == (30, 1000)
    assert part["devices"][:20] == whole["devices"][:20]
    assert part | {"devices": []} == whole | {"devices": []}
    assert "And 980 more" in as_text(part)
