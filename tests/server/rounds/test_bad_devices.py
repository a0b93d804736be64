import random
import struct

import numpy as np
import pytest

from flare_common import codec
from flare_common.model.entries import Entries
from flare_server.aggregation import influence
from rigs.rig import Rig
from tests.fuzz.handler import Handler

SIZE = 771


def floats(value, count=10):
    entries = Entries(np.arange(count), np.full(count, value, dtype=np.float32))
    return codec.encode_floats(entries, SIZE)


def sending(payload, examples=200):
    def tamper(node, reply):
        if node == 2 and reply.HasField("update"):
            reply.update.payload, reply.update.examples = payload, examples
        return reply

    return tamper


@pytest.mark.parametrize(
    "payload",
    [
        floats(1.0, 100),
        floats(1.0)[:-1],
        floats(1.0) + b"\0",
        floats(1.0).replace(struct.pack("<f", 1), struct.pack("<f", np.nan)),
        b"\xff" * 100,
        floats(3e38),
    ],
    ids=["over budget", "cut short", "trailing", "nan", "huge count", "overflowing"],
)
def test_a_bad_update_is_counted_against_its_sender_and_the_round_goes_on(rig, payload):
    rig.tamper = sending(payload)
    lines = rig.serve(rounds=3).until().records()
    assert [line["devices"] for line in lines] == [2, 2, 2]
    assert [rig.record_of(node).errors for node in range(3)] == [0, 0, 3]


@pytest.mark.parametrize("from_round", [0, 10])
def test_an_absurd_update_cannot_wreck_the_model(rig, from_round):
    rig.serve(rounds=40).until(from_round or (lambda: True))
    rig.tamper = sending(floats(1e12), examples=4_000_000_000)
    assert rig.until().records()[-1]["metrics"]["accuracy"] > 0.9
    assert rig.run.model.replica.values.abs().max() < 100


def test_an_absurd_update_is_bounded_when_it_is_the_rounds_only_one(rig):
    rig.serve(rounds=12).until(10)
    rig.tamper = sending(floats(1e12))
    rig.until(11)
    for node in (0, 1):
        rig.disconnect(node)
    assert rig.until(12).run.model.replica.values.abs().max() < 100


def test_no_claim_of_examples_gives_more_than_twice_the_medians_weight():
    assert influence.weights_by_examples([50, 100, 10**9]) == [0.5, 1.0, 2.0]


def test_rubbish_frames_cost_the_others_nothing(rig):
    rig.serve(rounds=6).until(2)
    rig.tamper = lambda node, reply: b"\xff\xff\xff" if node == 2 else reply
    assert rig.until().records()[-1]["devices"] == 2
    assert rig.now < 5


def test_error_text_stays_one_printable_line(rig, caplog):
    def failing(node, reply):
        if node == 2 and reply.HasField("update"):
            reply.failure.text = "<b>\x1b[2J\nforged line" + "x" * 10_000
        return reply

    rig.tamper = failing
    note = rig.serve(rounds=2).until().record_of(2).note
    assert note.startswith("<b> [2J forged line")
    assert len(note) <= 300
    assert "\x1b" not in caplog.text


def test_the_order_of_arrival_does_not_change_the_model(tmp_path):
    models = []
    for name, seconds in {"a": [0.1, 0.2, 0.3], "b": [0.3, 0.1, 0.2]}.items():
        with Rig(tmp_path / name) as rig:
            rig.seconds = dict(enumerate(seconds))
            rig.serve(nodes=np.argsort(seconds).tolist(), rounds=10).until()
            models.append(rig.run.model.replica.values)
    assert models[0].equal(models[1])


def test_mutated_replies_never_stop_the_server(tmp_path):
    draw = random.Random(0)
    with Handler(tmp_path) as handler:
        for _ in range(1500):
            handler.feed(draw.randbytes(draw.randrange(1, 24)))
        assert handler.rig.run.round > 50
        assert handler.rig.record_of(2).errors > 50


def test_a_fleet_with_nothing_left_to_learn_does_not_silence_a_device_with_news():
    usual = peak = influence.usual_norm([1.0, 2.0, 3.0], 0.0, 0.0)
    for _ in range(1000):
        usual = influence.usual_norm([1e-9, 1e-9, 3.0], usual, peak)
    assert usual == 0.1
