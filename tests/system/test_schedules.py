from collections import Counter

from rigs.broker_schedules import FAULTS, BrokeredWorld
from rigs.schedules import OCCASIONAL, USUAL, schedules


def check_a_hundred(first_seed, folder):
    tally = Counter()
    with schedules(folder, tally) as run:
        for seed in range(first_seed, first_seed + 100):
            run(seed)
    effects = "crash inside a step", "restore", "paused", "partial figure"
    assert min(tally[name] for name in (*USUAL, *OCCASIONAL, *effects)) > 5, tally


def test_work_counts_once_and_what_is_published_is_true(tmp_path):
    check_a_hundred(0, tmp_path)


def test_the_same_holds_while_gateways_and_the_broker_are_killed(tmp_path):
    tally = Counter()
    with schedules(tmp_path, tally, BrokeredWorld) as run:
        for seed in range(30):
            run(seed)
    assert min(tally[name] for name in (*FAULTS, "crash inside a step")) > 5, tally
    assert tally["rounds among faults"] > 30 * 4, tally
