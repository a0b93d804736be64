"""Two figures of a byte each, by which the server can tell that a device's data is wrong."""

import math

LOSS_STEPS = 8 / math.log(2)
SCALE_STEPS = 2 / math.log(2)
MOST = 63
"""A signed number takes one byte up to here."""


def write_start_loss(start: float, mean: float) -> int:
    """The first step's loss over the round's mean, in eighths of a doubling."""
    return _steps(start / mean, LOSS_STEPS) if start * mean > 0 else 0


def read_start_loss(steps: int, mean: float) -> float:
    return mean * math.exp(min(max(steps, -MOST), MOST) / LOSS_STEPS)


def write_data_scale(magnitude: float) -> int:
    """The data's mean magnitude in halves of a doubling, where 64 is 1. If it is unknown, 0."""
    return _steps(magnitude, SCALE_STEPS) + MOST + 1 if magnitude >= 0 else 0


def read_data_scale(steps: int) -> float:
    """The natural logarithm of the magnitude, or NaN."""
    return (steps - MOST - 1) / SCALE_STEPS if steps else math.nan


def _steps(ratio: float, per_unit: float) -> int:
    return round(min(max(per_unit * math.log(ratio), -MOST), MOST)) if ratio else -MOST
