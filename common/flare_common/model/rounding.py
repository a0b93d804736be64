"""Rounding the weights that `model()` draws at random, so that every processor draws the same.

From one seed, processors draw values that differ in their last bits. Rounding hides that, except
for a value at the very point where rounding turns up instead of down. So the server moves that
point, for each stretch of weights, to where none of them lies near it.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flare_common.model.layout import Layout

STRETCH = 8192
"""Weights that share a turning point. The nearest of them is about 10⁻⁵ of the spread from it."""
TURNING_POINTS = np.float32(3 / 8) + np.arange(256, dtype=np.float32) / 1024
STEPS_IN_A_SPREAD = 16
"""At least, and under twice as many. A weight then holds about seven bits."""
FEW_WEIGHTS = 1024
"""So many cost no more to download than a connection does, and are left as they are."""
EXPONENTS = range(-100, 101)
_EQUAL_BY_CHANCE = 2e-5


class Grid(NamedTuple):
    """How one tensor is rounded: to multiples of 2 ** `exponent`."""

    exponent: int
    turns: bytes
    """For each stretch, its place in `TURNING_POINTS`."""

    @property
    def step(self) -> np.float32:
        return np.float32(2.0**self.exponent)


Grids = Mapping[int, Grid]
"""By the tensor's place among the trained ones."""


def choose_grids(flat: Tensor, layout: Layout, redrawn: Mapping[str, Tensor]) -> dict[int, Grid]:
    """A grid for each tensor that is wholly random. `redrawn` holds those of another seed."""
    grids = {}
    for place, (spec, span) in enumerate(zip(layout.trained, layout.spans, strict=True)):
        other = redrawn.get(spec.name)
        if other is None or other.shape != spec.shape:
            continue
        if (exponent := _exponent(flat[span], other)) is not None:
            step = Grid(exponent, b"").step
            turns = (_clearest_turn(_floats(part) / step) for part in flat[span].split(STRETCH))
            grids[place] = Grid(exponent, bytes(turns))
    return grids if sum(layout.trained[place].size for place in grids) > FEW_WEIGHTS else {}


def round_to(grids: Grids, flat: Tensor, layout: Layout) -> None:
    """Steps are powers of two, so nothing here depends on the processor."""
    for part, step, turn in _stretches(grids, flat, layout):
        values = _floats(part) / step
        fraction, whole = np.modf(np.abs(values))
        # By magnitude, so that the turning point shifts no layer's mean. Adding 0 clears a -0.
        rounded = np.copysign(whole + (fraction >= turn), values) * step + np.float32(0)
        part.copy_(torch.from_numpy(rounded))


def _stretches(
    grids: Grids, flat: Tensor, layout: Layout
) -> Iterator[tuple[Tensor, np.float32, np.float32]]:
    for place, grid in grids.items():
        for part, turn in zip(flat[layout.spans[place]].split(STRETCH), grid.turns, strict=True):
            yield part, grid.step, TURNING_POINTS[turn]


def _exponent(drawn: Tensor, other: Tensor) -> int | None:
    """None if any of the tensor was given and not drawn, as pretrained weights are."""
    by_chance = max(_EQUAL_BY_CHANCE, 4 * torch.finfo(other.dtype).eps)
    drawn, other = (tensor.to("cpu", torch.float32).flatten() for tensor in (drawn, other))
    if len(drawn) < 2:
        return None
    spread = float((drawn - other).std()) / math.sqrt(2)
    if not 0 < spread < math.inf or drawn.std() > 2 * spread:
        return None
    exponent = math.floor(math.log2(spread / STEPS_IN_A_SPREAD))
    if exponent not in EXPONENTS:
        return None
    would_move = drawn[drawn == other].remainder(2.0**exponent).count_nonzero()
    return exponent if would_move <= by_chance * len(drawn) else None


def _clearest_turn(values: NDArray[np.float32]) -> int:
    fractions = np.sort(np.append(np.modf(np.abs(values))[0], [0, 1]))
    above = np.searchsorted(fractions, TURNING_POINTS)
    room = np.minimum(fractions[above] - TURNING_POINTS, TURNING_POINTS - fractions[above - 1])
    return int(room.argmax())


def _floats(part: Tensor) -> NDArray[np.float32]:
    return part.to("cpu", torch.float32).numpy()
