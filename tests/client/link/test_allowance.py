import pytest

from flare_client.link.allowance import FILE, Allowance
from flare_common.errors import FlareError
from flare_common.protocol.carrier import DAY

LIMIT = 1_000_000


class Machine:
    def __init__(self, state):
        self.state, self.uptime, self.wall = state, 0, 1.8e9

    def boot(self, clock_change=0):
        self.uptime, self.wall = 0, self.wall + clock_change
        return Allowance(self.state, LIMIT, uptime=lambda: self.uptime, wall=lambda: self.wall)

    def run(self, seconds):
        self.uptime += seconds
        self.wall += seconds


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_bytes_come_back_after_30_days(machine):
    allowance = machine.boot()
    allowance.spend(LIMIT // 2)
    machine.run(10 * DAY)
    allowance.spend(LIMIT // 2)
    machine.run(20 * DAY)
    assert (allowance.exhausted, allowance.days_to_wait()) == (True, 1)
    machine.run(DAY)
    assert (allowance.exhausted, allowance.spent) == (False, LIMIT // 2)


def test_a_power_cut_gives_nothing_back_and_writes_are_few(machine):
    allowance, versions = machine.boot(), set()
    for _ in range(100):
        allowance.spend(500)
        versions.add((machine.state / FILE).read_text())
    assert len(versions) <= 13
    assert 50_000 <= machine.boot().spent <= 50_000 + LIMIT // 256
    allowance.save()
    assert machine.boot().spent == 50_000


@pytest.mark.parametrize(
    ("days", "exhausted"), [(-20_000, True), (4000, True), (5, True), (40, False)]
)
def test_only_a_likely_downtime_counts(machine, days, exhausted):
    machine.boot().spend(LIMIT)
    assert machine.boot(days * DAY).exhausted == exhausted


def test_days_pass_on_a_machine_whose_clock_restarts_at_every_boot(machine):
    machine.boot().spend(LIMIT)
    for _ in range(32):
        machine.wall = 0
        allowance = machine.boot()
        machine.run(DAY)
        allowance.tick()
    assert not allowance.exhausted


def test_a_damaged_count_is_not_taken_for_zero(machine):
    (machine.state / FILE).write_text("{")
    with pytest.raises(FlareError, match="Delete it"):
        machine.boot()
