"""What the server has concluded of a device. Status reads it, so this imports nothing heavy."""

from dataclasses import dataclass
from typing import Literal

Reason = Literal["", "data scale", "noise", "misfit", "oversized"]
EXPLANATIONS = {
    "data scale": "The values in its data are over five times larger or smaller than the fleet's.",
    "noise": "Its updates look like noise: they fall evenly all over the model.",
    "misfit": "The model learns the fleet's data but not this device's. Its labels may be wrong.",
    "oversized": "Its updates are over five times the fleet's usual size.",
    "buffers": "Its buffers are far from the fleet's, and were left out. Check its inputs' scale.",
}


@dataclass(slots=True, eq=False, kw_only=True)
class Standing:
    """What a device's updates have shown of it."""

    counted: int = 0
    """The round that its last counted update was trained for."""
    loss: float | None = None
    """The global model's on its training data, over its last few updates."""
    suspicion: Reason = ""
    named_in: int = 0
    discounted: bool = False
    """Its updates have lost weight."""
    evidence: bytes = b""
    """A row of `suspicion.EVIDENCE`."""
