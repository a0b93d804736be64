import math
import random

import pytest
import torch

from flare_common.learning.batches import magnitude
from flare_common.protocol import clues
from flare_common.protocol.wire import round_pb2 as wire


def test_clues_come_back_close_to_what_they_were():
    draw = random.Random(0)
    for _ in range(500):
        mean, size = draw.choice([-1, 1]) * 10 ** draw.uniform(-20, 20), 10 ** draw.uniform(-9, 9)
        start = mean * 10 ** draw.uniform(-2, 2)
        read = clues.read_start_loss(clues.write_start_loss(start, mean), mean)
        assert read == pytest.approx(start, rel=0.05)
        assert abs(clues.read_data_scale(clues.write_data_scale(size)) - math.log(size)) < 0.18


@pytest.mark.parametrize("value", [0.0, -1.0, 1e-45, 3e38, math.inf, math.nan])
def test_no_value_takes_more_than_its_byte(value):
    start, scale = clues.write_start_loss(value, 1e-30), clues.write_data_scale(value)
    assert wire.Update(start_loss=start, data_scale=scale).ByteSize() <= 4


def test_a_batchs_magnitude_is_that_of_its_inputs():
    inputs, labels = torch.full((4, 3), -2.0), torch.zeros(4, 1)
    assert magnitude([inputs, labels]) == magnitude({"y": labels, "x": [inputs.half()]}) == 2
    for unknown in ([inputs.long(), inputs], [inputs.to_sparse()], ["text"], None):
        assert math.isnan(magnitude(unknown))
