import numpy as np
import pytest

from flare_server.aggregation.influence import norms


def test_a_norm_is_right_and_the_same_to_the_bit_whatever_is_measured_with_it():
    draw = np.random.default_rng(0)
    lengths = draw.permutation([0, 1, *[61] * 300, *[3000] * 5, 8192, 20_000, 20_000])
    updates = [draw.normal(0, 1e25, length).astype(np.float32) for length in lengths]
    together = norms(updates)
    assert together == pytest.approx([np.linalg.norm(u.astype(np.float64)) for u in updates])
    assert together == [norms([update])[0] for update in updates]
