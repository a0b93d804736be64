"""Pooling the buffers that devices have measured, such as BatchNorm's statistics."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import TypeVar

import torch
from torch import Tensor

from flare_common.model.layout import Layout
from flare_server.aggregation.suspicion import FEWEST_PEERS

LIMIT = 20.0

Sender = TypeVar("Sender")
Buffers = Mapping[str, Tensor]


def strays(reports: Mapping[Sender, Buffers], layout: Layout) -> set[Sender]:
    """Whose report holds a buffer far from the median's size. No part of such a report is sound."""
    found = set()
    for name in (spec.name for spec in layout.travelling):
        values = {at: report[name].double() for at, report in reports.items() if name in report}
        # A mean may honestly be near zero, but a variance has a scale of its own.
        scaled = name.endswith("running_var") and len(values) >= FEWEST_PEERS
        size_of = torch.mean if scaled else torch.max
        sizes = {at: float(size_of(value.abs())) for at, value in values.items() if value.numel()}
        usual = median_low(sizes.values() or [0])
        low, high = (usual, usual) if scaled and usual else (0, max(1, usual))
        found |= {at for at, size in sizes.items() if not low / LIMIT <= size <= high * LIMIT}
    return found


def pool(reports: Sequence[Buffers], layout: Layout) -> dict[str, Tensor]:
    """The mean of each buffer over the reports that hold it."""
    pooled = {}
    for spec in layout.travelling:
        if values := [report[spec.name].double() for report in reports if spec.name in report]:
            # Sorted, so that the order of arrival cannot change the rounding.
            pooled[spec.name] = torch.stack(values).sort(0).values.mean(0).to(spec.torch_dtype)
    return pooled
