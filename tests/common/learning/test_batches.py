from collections import namedtuple
from dataclasses import dataclass

import torch

from flare_common.learning.batches import move

Pair = namedtuple("Pair", "inputs labels")


@dataclass(frozen=True)
class Example:
    name: str
    parts: dict


def test_every_tensor_of_a_nested_batch_moves_to_the_processor():
    batch = [Example("first", {"pair": Pair(torch.ones(2), (torch.ones(1), None))})]
    (moved,) = move(batch, torch.device("meta"))
    pair = moved.parts["pair"]
    assert pair.inputs.is_meta and pair.labels[0].is_meta
    assert (moved.name, pair.labels[1]) == ("first", None)
    assert batch[0].parts["pair"].inputs.is_cpu
