import pytest

from flare_common.errors import FlareError
from flare_common.protocol.link import PART_BYTES, Reassembler, parts, split_address
from flare_common.protocol.wire.link_pb2 import Up


@pytest.mark.parametrize("size", [0, 1, PART_BYTES, PART_BYTES + 1, 3 * PART_BYTES])
def test_parts_rejoin_and_only_the_last_says_so(size):
    frame = bytes(i % 251 for i in range(size))
    pieces, lasts = zip(*parts(frame), strict=True)
    frames = Reassembler()
    for _ in range(2):
        assert all(frames.add(Up(part=piece), size) is None for piece in pieces[:-1])
        assert frames.add(Up(frame=pieces[-1]), size) == frame
    assert max(map(len, pieces)) <= PART_BYTES
    assert lasts == (False,) * (len(pieces) - 1) + (True,)


@pytest.mark.parametrize(
    ("address", "expected"),
    [(" Host:80 ", ("host", 80)), ("host", ("host", 9092)), ("[::1]:0", ("::1", 0))],
)
def test_addresses(address, expected):
    assert split_address(address) == expected


@pytest.mark.parametrize(
    "address", ["", ":1", "h:x", "h:70000", "https://h:1", "::1", "a b", "a..b"]
)
def test_bad_addresses(address):
    with pytest.raises(FlareError, match="HOST:PORT"):
        split_address(address)
