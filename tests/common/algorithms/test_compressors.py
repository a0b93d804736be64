import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from flare_common.algorithms.baselines import counts_per_tensor, largest_per_tensor
from flare_common.model.layout import Layout, Role, TensorSpec
from flare_common.model.selection import GROUP, add_difference


@given(
    sizes=st.lists(st.sampled_from([0, 1, 7, GROUP - 1, GROUP, 4 * GROUP, 2000]), max_size=6),
    density=st.sampled_from([0, 0.003, 0.2, 1]),
    levels=st.sampled_from([1, 10**6]),
    seed=st.integers(0, 2**31),
)
def test_each_tensor_gives_its_own_largest_entries(sizes, density, levels, seed):
    specs = [TensorSpec(str(i), (n,), "float32", Role.TRAINED) for i, n in enumerate([*sizes, 3])]
    layout = Layout(specs)
    w = np.random.default_rng(seed).integers(-levels, levels + 1, layout.size).astype(np.float32)
    a, g = torch.zeros(2, layout.size)
    sent = largest_per_tensor(a, add_difference(a, 1, torch.from_numpy(w), g), layout, density)
    assert np.array_equal(w[sent.indices], sent.values)
    for span, count in zip(layout.spans, counts_per_tensor(layout, density), strict=True):
        own = sent.values[(span.start <= sent.indices) & (sent.indices < span.stop)]
        expected = np.sort(np.abs(w[span]))[::-1][:count]
        assert np.array_equal(np.sort(np.abs(own))[::-1], expected[expected > 0])
