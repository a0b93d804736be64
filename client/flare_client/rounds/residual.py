"""What a device has learnt but not yet had counted."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from flare_client.training.learner import DivergedError, Learner
from flare_common import codec
from flare_common.algorithms.base import Compressor, Guide, LocalRound
from flare_common.algorithms.guides import Clip
from flare_common.model.replica import Replica

LARGE = 4_000_000
LARGE_NORM_EVERY = 10


@dataclass(frozen=True)
class Update:
    round: int
    payload: bytes
    examples: int
    loss: float
    metrics: dict[str, float] = field(default_factory=dict)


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

    def train(
        self,
        learner: Learner,
        replica: Replica,
        guides: Iterable[Callable[[LocalRound], Guide]],
        compressor: Compressor,
    ) -> Update:
        """The device's part of round k. If it raises, the residual is as it was."""
        weights, settings, k = learner.weights, compressor.settings, replica.round + 1
        local = LocalRound(
            k=k,
            w=weights.flat,
            g=replica.values,
            a=self.values,
            rounds_since=max(1, k - self.trained),
            parameters=weights.parameters,
            layout=weights.layout,
            settings=settings,
            memory=self.memory,
            moved=replica.moved,
        )
        # Step 1: from w = g, train with the pull towards g + a.
        weights.load(local.g)
        try:
            trained = learner.train(k, settings, [make(local) for make in (*guides, Clip)])
            check_finite(local.w)
        except DivergedError:
            self.memory.clear()
            raise
        # Steps 2 and 3: a += w − g, then take the largest entries out of a. Step 4 is the server's.
        payload = compressor.compress(local)
        self.trained = k
        self.pending = Update(k, payload, trained.examples, trained.loss, trained.metrics)
        return self.pending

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


def check_finite(weights: Tensor) -> None:
    if not weights.sum().float().isfinite():
        raise DivergedError("the weights are no longer finite")
