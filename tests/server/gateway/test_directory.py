"""The run's rules for seats, across two gateways."""

from unittest.mock import Mock

import pytest

from flare_common.protocol.wire.link_pb2 import Refusal
from flare_server.fleet.register import Claim
from flare_server.gateway.directory import Directory
from flare_server.transport import Joined, Left, Received


class Two:
    def __init__(self):
        self.directory, self._events = Directory("north"), []
        self.directory.attach(self._events.append)
        self.a, self.b = (self.directory.open(Mock()) for _ in range(2))
        self.claim(self.a, 1)
        (joined,) = self._events
        self.node = joined.node
        self._events.clear()

    def claim(self, desk, seat, process=1, labels=("north",)):
        desk.claim(seat, Claim.of(bytes(16), "camera", b""), process)
        self.directory.checked(self.directory.unchecked.pop(), labels)

    def news(self):
        kinds = [type(event) for event in self._events]
        self._events.clear()
        return kinds


@pytest.fixture
def two():
    return Two()


def test_a_move_starts_the_session_afresh_only_if_a_request_was_out(two):
    two.claim(two.b, 7)
    two.a.orders.drop.assert_called_once_with(1, None)
    two.a.left(1)
    assert two.news() == []
    two.directory.send([(two.node, b"?")])
    two.b.orders.send.assert_called_once_with([(7, b"?")])
    two.claim(two.a, 2)
    two.b.received([(7, b"too late")])
    assert two.news() == [Joined]


def test_only_what_was_asked_of_a_seat_is_heard_from_it(two):
    two.directory.send([(two.node, b"?")])
    two.b.received([(1, b"another gateway's seat")])
    two.a.received([(1, b"asked"), (1, b"unasked")])
    assert two.news() == [Received]


def test_clones_wait_for_one_probe_and_are_all_refused(two):
    for seat in (7, 8):
        two.claim(two.b, seat, process=seat)
    two.a.orders.probe.assert_called_once_with(1)
    two.a.alive(1)
    assert [call.args for call in two.b.orders.drop.mock_calls] == [
        (n, Refusal.CLONE) for n in (7, 8)
    ]
    assert two.news() == []


def test_a_restarted_device_gets_in_once_its_old_gateway_is_given_up(two):
    two.claim(two.b, 7, process=2)
    two.b.orders.admit.assert_not_called()
    two.directory.close(two.a)
    two.b.orders.admit.assert_called_once_with(7, left_out=False)
    assert two.news() == [Left, Joined]


def test_a_device_that_moves_without_its_label_leaves_the_run(two):
    two.claim(two.b, 7, labels=())
    two.b.orders.admit.assert_called_once_with(7, left_out=True)
    assert two.news() == [Left]
