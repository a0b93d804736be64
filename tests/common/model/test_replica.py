import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from flare_common.model.digest import BLOCK_WORDS, WORD_KEYS, block_digest, model_digest
from flare_common.model.entries import Entries
from flare_common.model.replica import Replica
from flare_common.model.weights import Weights


@given(seed=st.integers(0, 2**31), count=st.integers(0, 500))
def test_the_running_digest_is_the_digest_of_the_whole(seed, count):
    generator = np.random.default_rng(seed)
    weights = Weights(nn.ParameterList([torch.ones(n) for n in (3, BLOCK_WORDS + 5, 0, 700)]))
    replica = Replica(weights, weights.flat.clone())
    before = replica.digest
    indices = np.sort(generator.choice(weights.layout.size, count, replace=False))
    replica.apply(Entries(indices, generator.normal(size=count).astype(np.float32)))
    assert replica.digest == Replica(weights, replica.values).digest
    assert (replica.digest != before) == bool(count)


def test_the_digest_is_as_documented():
    assert WORD_KEYS[:2].tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F5]
    block = block_digest(np.array([1.0, -2.0], dtype="<f4").view(np.uint8))
    assert block == (0xE220A8397B1DCDAF * 0x3F800000 + 0x6E789E6AA1B965F5 * 0xC0000000) % 2**64
    assert model_digest(np.array([block], dtype=np.uint64)) == 0x595E2242F9800000
