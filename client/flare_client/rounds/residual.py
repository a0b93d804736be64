"""What a device has learnt but not yet had counted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from flare_common import codec
from flare_common.algorithms.base import Compressor

LARGE = 4_000_000
LARGE_NORM_EVERY = 10


@dataclass(frozen=True)
class Update:
    """What a device sent for a round."""

    round: int
    payload: bytes
    examples: int
    loss: float
    metrics: dict[str, float] = field(default_factory=dict)
    clues: Sequence[int] = (0, 0)


@dataclass
class Residual:
    """Every local change is in `values`, in `pending`, or in an update that counted."""

    values: Tensor
    pending: Update | None = None
    """Sent, with no verdict yet."""
    counted: int = 0
    """The round of the last update known to have counted."""
    trained: int = 0
    memory: dict[str, Tensor] = field(default_factory=dict)
    """What the algorithm keeps beside the residual."""
    _norm: tuple[int, float] | None = None

    def norm(self) -> float:
        """Nothing is decided by it, so a large residual is read for it only now and then."""
        period = self.trained // (LARGE_NORM_EVERY if len(self.values) > LARGE else 1)
        if self._norm is None or self._norm[0] != period:
            self._norm = period, float(self.values.dot(self.values).sqrt())
        return self._norm[1]

    def hear(self, counted: int) -> bool:
        """Take in which update counted last. False if this state knows nothing of it."""
        if self.pending and self.pending.round == counted:
            self.counted, self.pending = counted, None
        return counted == self.counted

    def take_back(self, compressor: Compressor) -> None:
        if self.pending:
            entries = codec.decode(self.pending.payload, compressor.layout.size)
            compressor.take_back(self.values, entries)
            self.pending = None

    def recover(self, compressor: Compressor, counted: Mapping[int, bytes]) -> None:
        """Account for the updates that have counted since this state was saved."""
        unknown = dict(counted)
        if self.pending and unknown.pop(self.pending.round, None) is not None:
            self.pending = None
        self.take_back(compressor)
        for payload in unknown.values():
            compressor.catch_up(self.values, codec.decode(payload, compressor.layout.size))
        self.counted = max(counted, default=self.counted)

    def clear(self, counted: int) -> None:
        """Give up the unsent work, when nothing tells what of it has counted."""
        self.values.zero_()
        self.memory.clear()
        self.pending, self.counted, self._norm = None, counted, None
