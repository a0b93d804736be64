import numpy as np
import pytest
import torch
from torch import nn

from flare_common.errors import FlareError
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.model.replica import Replica
from flare_common.model.rounding import choose_grids, round_to
from flare_common.model.weights import Weights
from flare_common.protocol.blocks import read_block, write_block
from flare_common.protocol.brief import grids_in
from flare_common.protocol.wire import round_pb2 as wire

SHAPE = 300, 333
GIVEN = torch.randn(SHAPE, generator=torch.Generator().manual_seed(7))
DRAWS = {
    "normal": lambda: torch.randn(SHAPE) * 0.03,
    "uniform": lambda: torch.rand(SHAPE) - 0.5,
    "truncated": lambda: nn.init.trunc_normal_(torch.empty(SHAPE), std=0.02, a=-0.04, b=0.04),
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(SHAPE)),
    "around one": lambda: 1 + 0.02 * torch.randn(SHAPE),
    "tiny": lambda: torch.randn(SHAPE) * 1e-12,
    "with a row of padding": lambda: nn.Embedding(*SHAPE, padding_idx=0).weight.detach(),
}
NOT_DRAWN = {
    "pretrained": lambda: GIVEN.clone(),
    "pretrained, with new rows": lambda: torch.cat([GIVEN[:200], torch.randn(100, 333)]),
    "one pretrained row": lambda: torch.cat([GIVEN[:1], torch.randn(299, 333)]),
    "pretrained, with noise": lambda: GIVEN + 0.1 * torch.randn(SHAPE),
    "constant": lambda: torch.full(SHAPE, 0.1),
    "infinite in places": lambda: torch.randn(SHAPE).fill_diagonal_(-torch.inf),
    "too few to matter": lambda: torch.randn(32, 32),
}


def drawn(draw, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        one, other = draw(), draw()
    layout = Layout([TensorSpec("weight", tuple(one.shape), "float32", Role.TRAINED)])
    flat = one.flatten().float()
    return flat, layout, choose_grids(flat, layout, {"weight": other})


def after_rounding(flat, layout, grids):
    round_to(grids, copy := flat.clone(), layout)
    return copy


def replica_of(flat):
    weights = Weights(nn.ParameterDict({"weight": flat.view(SHAPE).clone()}))
    return Replica(weights, flat)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", DRAWS)
def test_draws_that_differ_in_their_last_bits_round_alike_and_keep_their_statistics(name, seed):
    flat, *how = drawn(DRAWS[name], seed)
    rounded, spread = after_rounding(flat, *how), flat.std()
    for error in (-3e-6, 3e-6):
        theirs = after_rounding(flat + error * spread, *how)
        assert theirs.numpy().tobytes() == rounded.numpy().tobytes()
    assert (rounded - flat).abs().max() < spread / 25
    assert abs(rounded.std() / spread - 1) < 0.003
    assert abs((rounded - flat).mean()) < spread / 300


@pytest.mark.parametrize("name", NOT_DRAWN)
def test_what_is_not_wholly_drawn_stays_exact(name):
    assert not drawn(NOT_DRAWN[name])[2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_holds_the_rounded_weights_exactly(dtype):
    flat, *how = drawn(lambda: torch.randn(SHAPE).to(dtype))
    rounded = after_rounding(flat, *how)
    assert not rounded.equal(flat)
    assert rounded.to(dtype).float().equal(rounded)


@pytest.mark.parametrize("name", DRAWS)
def test_a_rounded_block_costs_under_a_byte_a_weight(name):
    flat, layout, grids = drawn(DRAWS[name])
    replica = replica_of(after_rounding(flat, layout, grids))
    blocks = [write_block(replica, number, grids) for number in range(len(layout.blocks))]
    assert sum(block.ByteSize() for block in blocks) < 0.92 * layout.size
    read = b"".join(read_block(block, layout, grids) for block in blocks)
    assert read == replica.values.numpy().tobytes()


@pytest.mark.parametrize("share", [0.001, 0.3, 1])
def test_a_block_is_exact_and_no_larger_whatever_training_has_done_to_it(share):
    flat, layout, grids = drawn(DRAWS["normal"])
    values, random = after_rounding(flat, layout, grids), np.random.default_rng(0)
    changed = random.random(layout.size) < share
    values.numpy().view("u4")[changed] = random.integers(2**32, size=changed.sum(), dtype="u4")
    values[:4] = torch.tensor([-0.0, torch.inf, torch.nan, -128 * float(grids[0].step)])
    block = write_block(replica := replica_of(values), 0, grids)
    assert read_block(block, layout, grids) == replica.read_block(0).tobytes()
    assert len(block.data) + len(block.codes) <= min(4, 1 + 4 * share) * 65_536


@pytest.mark.parametrize(
    "spoil", [{"codes": b"\xff\xff"}, {"codes": b"\x03\x00"}, {"data": b"123"}, {"number": 1}]
)
def test_a_damaged_block_is_refused(spoil):
    flat, layout, grids = drawn(DRAWS["normal"])
    block = write_block(replica_of(after_rounding(flat, layout, grids)), 0, grids)
    block.MergeFrom(wire.Block(**spoil))
    with pytest.raises(ValueError, match=r"damaged|wrong length"):
        read_block(block, layout, grids)


@pytest.mark.parametrize(("place", "exponent", "turns"), [(1, 0, 13), (0, 500, 13), (0, 0, 12)])
def test_a_grid_that_does_not_fit_is_refused(place, exponent, turns):
    brief = wire.Brief(grids={place: wire.Grid(exponent=exponent, turns=bytes(turns))})
    with pytest.raises(FlareError, match="does not fit"):
        grids_in(brief, drawn(DRAWS["normal"])[1])
