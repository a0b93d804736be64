"""What crosses the broker, with no broker."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flare_common.errors import FlareError
from flare_common.protocol.link import TIMING
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.protocol.wire.broker_pb2 import Envelope
from flare_server.fleet.gateway_key import FILE, gateway_credentials, write_gateway_key
from flare_server.fleet.register import Fleet
from flare_server.gateway.broker import pieces, trunk
from flare_server.gateway.broker.address import read_broker
from flare_server.gateway.broker.gateway_end import GatewayEnd
from flare_server.gateway.broker.run_end import RunEnd
from flare_server.gateway.directory import Directory


@pytest.mark.parametrize("seed", range(20))
def test_messages_arrive_whole_in_order_and_once_over_a_broker_that_loses_them(seed, monkeypatch):
    monkeypatch.setattr(trunk, "CHUNK_BYTES", 50)
    monkeypatch.setattr(trunk, "WINDOW_BYTES", 200)
    rng = random.Random(seed)
    ends = [trunk.Trunk(Envelope(), TIMING, 0) for _ in range(2)]
    written = [[rng.randbytes(rng.choice([0, 7, 300])) for _ in range(20)] for _ in ends]
    for end, messages in zip(ends, written, strict=True):
        for message in messages:
            end.write(message)
    read = [[], []]
    for now in range(2000):
        for side, end in enumerate(ends):
            envelopes = [Envelope.FromString(data) for data in end.due(now)]
            assert sum(len(envelope.data) for envelope in envelopes) < 250
            for envelope in envelopes:
                for _ in range(rng.choice([0, 1, 1, 1, 2])):
                    read[side] += ends[1 - side].take(envelope, now)
        if all(end.flushed for end in ends):
            break
    assert read == written


def carried(packer, cache, frames):
    """The frames as a gateway gets them, and the bytes that took."""
    orders = list(packer.pack(frames))
    cache.update((order.keep.number, order.keep.data) for order in orders[:-1])
    return cache.unpack(orders[-1].frames), sum(order.ByteSize() for order in orders)


@given(st.lists(st.lists(st.binary(max_size=90), max_size=4), max_size=6))
@settings(derandomize=True, deadline=None)
def test_any_frames_come_out_as_they_went_in_and_the_cache_stays_small(batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "CACHE_BYTES", 600)
        packer, cache = pieces.Packer(), pieces.Cache()
        for batch in batches * 2:
            frames = [*enumerate(batch * 2)]
            assert carried(packer, cache, frames)[0] == frames
            assert len(cache) <= 2


def test_deltas_blocks_and_packs_cross_once_whatever_else_a_request_holds():
    rng, packer, cache = random.Random(0), pieces.Packer(), pieces.Cache()
    deltas, data = [rng.randbytes(5000) for _ in range(3)], rng.randbytes(30_000)

    def request(seat):
        return wire.Request(
            ticket=seat,
            deltas=deltas[seat % 3 :],
            blocks=[wire.Block(number=1, data=data)] * (seat % 2),
            pack_part=wire.PackPart(data=data),
            rest=seat,
        ).SerializeToString()

    for seats, shared in ((range(1, 101), 75_000), (range(101, 201), 0)):
        frames = [(seat, request(seat)) for seat in seats]
        unpacked, size = carried(packer, cache, frames)
        assert unpacked == frames
        assert shared < size < shared + 100 * 40


def test_noise_on_the_subjects_harms_neither_end():
    rng, run, gateway = random.Random(0), RunEnd(Directory(), TIMING), GatewayEnd("g", TIMING, 0)
    for now in range(300):
        for source, sink in ((gateway, run), (run, gateway)):
            for _, envelope in source.due(now):
                garbled = bytearray(envelope)
                garbled[rng.randrange(len(garbled))] = rng.randrange(256)
                sink.take(bytes(garbled) if now < 200 and rng.random() < 0.5 else envelope, now)
    assert gateway.linked
    assert "serving" in {state.state for state in run.states() if state.name == "g"}


@pytest.mark.parametrize(
    ("text", "addresses", "channel", "login", "tls"),
    [
        ("nats://127.0.0.1:5000", ("127.0.0.1:5000",), "", "", False),
        (" NATS://localhost/ ", ("localhost:4222",), "", "", False),
        ("tls://[::1]/two", ("[::1]:4222",), "two", "", True),
        ("u:p%40@a.invalid, b.invalid:1", ("a.invalid:4222", "b.invalid:1"), "", "u:p@", True),
    ],
)
def test_a_broker_is_read_as_people_write_it(text, addresses, channel, login, tls):
    broker = read_broker(text)
    assert (broker.addresses, broker.channel, broker.login) == (addresses, channel, login)
    assert bool(broker.tls) == tls
    assert "p@" not in f"{broker} {broker!r}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nats://broker.invalid", "needs a login"),
        ("127.0.0.1,broker.invalid", "needs a login"),
        ("http://u:hunter2@127.0.0.1/a/b", "must be nats://"),
        ("nats://127.0.0.1/a.>", "must be nats://"),
        ("127.0.0.1/a,127.0.0.1/b", "different channels"),
        ("nats://127.0.0.1:port", "not an address"),
    ],
)
def test_a_broker_that_will_not_do_is_refused(text, said):
    with pytest.raises(FlareError, match=said) as caught:
        read_broker(text)
    assert "hunter2" not in str(caught.value)


def test_a_gateways_key_is_private_and_a_missing_or_damaged_one_is_explained(tmp_path):
    with pytest.raises(FlareError, match="flare-server certify"):
        gateway_credentials(tmp_path)
    credentials = Fleet(tmp_path / "fleet").credentials()
    assert gateway_credentials(tmp_path / "fleet") == credentials
    write_gateway_key(tmp_path, credentials)
    assert gateway_credentials(tmp_path) == credentials
    assert not (tmp_path / FILE).stat().st_mode & 0o077
    (tmp_path / FILE).write_text("[]")
    with pytest.raises(FlareError, match="damaged"):
        gateway_credentials(tmp_path)
