import queue
import threading
import time

import httpx
import pytest
from flwr.app import Message

from flare_common.errors import TransientError
from flare_common.flower.frames import content_with, frame_in
from flare_server.flower import grid_transport
from flare_server.flower.grid_transport import GridTransport
from flare_server.transport import Joined, Left, Received
from rigs.memory_grid import MemoryGrid

NODE = 10
FRAME = b"\x10\x01"


@pytest.fixture
def joined(tmp_path, monkeypatch):
    monkeypatch.setattr(grid_transport, "ROLL_CALL_EVERY", 0.05)
    grid = MemoryGrid(lambda m, _: Message(content_with(frame_in(m)), reply_to=m), tmp_path, 1)
    events = queue.SimpleQueue()
    with GridTransport(grid) as transport:
        transport.attach(events.put)
        assert events.get(timeout=30) == Joined(NODE)
        yield grid, transport, lambda: events.get(timeout=30)


def test_frames_travel_until_the_node_leaves(joined):
    grid, transport, next_event = joined
    transport.send([(NODE, FRAME), (99, FRAME)])
    assert next_event() == Received(NODE, FRAME)
    grid.nodes = {}
    assert next_event() == Left(NODE)


@pytest.mark.parametrize("fault", ["too long", "refused", "raises"])
def test_a_fault_begins_a_new_session(joined, fault):
    grid, transport, next_event = joined
    if fault == "too long":
        transport.limit_frames(1)
    else:
        grid.push_messages = lambda messages: [None] if fault == "refused" else 1 / 0
    transport.send([(NODE, FRAME)])
    assert [next_event(), next_event()] == [Left(NODE), Joined(NODE)]


def test_a_silent_node_is_polled_ever_more_gently(joined):
    grid, transport, _ = joined
    grid.tamper = lambda message, reply: None
    began = time.monotonic()
    transport.send([(NODE, FRAME)])
    time.sleep(1)
    assert grid.pulls < (time.monotonic() - began) / grid_transport.SHORTEST_PAUSE / 4


@pytest.mark.parametrize("translated", [False, True])
def test_a_superlink_that_disowns_the_run_stops_it(tmp_path, translated):
    def refuse():
        try:
            httpx.Response(
                401, request=httpx.Request("POST", "http://127.0.0.1")
            ).raise_for_status()
        except httpx.HTTPStatusError as error:
            if translated:
                raise RuntimeError("Authentication failed.") from error
            raise

    grid, stop = MemoryGrid(None, tmp_path), threading.Event()
    grid.get_node_ids = refuse
    with pytest.raises(TransientError, match="again"), GridTransport(grid, stop) as transport:
        transport.attach(print)
        assert stop.wait(30)
