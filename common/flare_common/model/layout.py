"""The order, shapes and roles of a model's tensors, and the blocks they are compared in."""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from flare_common.model.digest import BLOCK_WORDS

BLOCK_BYTES = 4 * BLOCK_WORDS


class Role(StrEnum):
    """What training does to a tensor, and so how it travels."""

    TRAINED = "trained"
    FROZEN = "frozen"
    """Never changes, so it travels only to a device whose copy differs."""
    BUFFER = "buffer"
    """Training may read and write it."""
    STATISTIC = "statistic"
    """A norm layer's running statistic, which training writes but never reads."""


class TensorSpec(NamedTuple):
    """All that both ends must agree on about one tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def held_bytes(self) -> int:
        """A replica holds trained weights as float32, whatever the model computes in."""
        return self.size * (4 if self.role is Role.TRAINED else self.torch_dtype.itemsize)

    def __str__(self) -> str:
        return f"{self.role} {self.dtype}{list(self.shape)}"


class Block(NamedTuple):
    """A range of bytes: of the flat weights if the tensor is trained, else of the tensor."""

    tensor: TensorSpec
    start: int
    stop: int


class Layout:
    """A model's tensors in order, with the place of each trained one in the flat weights."""

    def __init__(
        self, tensors: Iterable[TensorSpec], layers: Mapping[str, str] | None = None
    ) -> None:
        self.tensors = tuple(tensors)
        self.layers = layers or {}
        """What kind each layer is, by its name, where that is known."""
        self.trained = self.having(Role.TRAINED)
        self.travelling = self.having(Role.BUFFER, Role.STATISTIC)
        ends = list(accumulate(spec.size for spec in self.trained))
        self.size = ends[-1] if ends else 0
        self.ends = np.array(ends, dtype=np.int64)
        self.spans = [slice(e - spec.size, e) for spec, e in zip(self.trained, ends, strict=True)]
        self.blocks = [
            block
            for spec, span in zip(self.trained, self.spans, strict=True)
            for block in _cut(spec, 4 * span.start)
        ]
        self.block_starts = np.array([block.start // 4 for block in self.blocks], dtype=np.int64)
        """The first coordinate of each trained block. These blocks come first."""
        self.blocks += [b for spec in self.having(Role.FROZEN, Role.BUFFER) for b in _cut(spec, 0)]

    def having(self, *roles: Role) -> list[TensorSpec]:
        return [spec for spec in self.tensors if spec.role in roles]

    def difference(self, other: "Layout", theirs: str) -> str | None:
        """Name the first way in which `other`, which belongs to `theirs`, differs."""
        here = {spec.name: spec for spec in self.tensors}
        there = {spec.name: spec for spec in other.tensors}
        absent = [name for name in there if name not in here]
        extra = [name for name in here if name not in there]
        if absent and extra:
            return f"it has '{extra[0]}' where {theirs} has '{absent[0]}'"
        if absent or extra:
            return f"it lacks '{absent[0]}'" if absent else f"{theirs} has no '{extra[0]}'"
        for name, spec in here.items():
            if spec != there[name]:
                return f"'{name}' is {spec}, but {there[name]} in {theirs}"
        for name in [*self.layers, *other.layers] if self.layers and other.layers else ():
            ours, their = (layout.layers.get(name, "absent") for layout in (self, other))
            if ours != their:
                return f"the layer '{name}' is {ours}, but {their} in {theirs}"
        return None if self.tensors == other.tensors else "its tensors come in another order"


def _cut(spec: TensorSpec, start: int) -> list[Block]:
    stop = start + spec.held_bytes
    return [Block(spec, at, min(at + BLOCK_BYTES, stop)) for at in range(start, stop, BLOCK_BYTES)]
