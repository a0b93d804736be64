"""A device's part in one run: following the server's model and answering its jobs."""

import logging
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from flare_client.rounds.local_round import local_round
from flare_client.rounds.residual import Residual, Update
from flare_client.training.learner import DivergedError, Learner
from flare_common import codec
from flare_common.algorithms import find_algorithm
from flare_common.algorithms.base import Compressor, LocalRound
from flare_common.errors import FlareError
from flare_common.model.entries import Entries
from flare_common.model.layout import Role
from flare_common.model.replica import Replica
from flare_common.model.rounding import round_to
from flare_common.protocol.blocks import read_block
from flare_common.protocol.brief import grids_in, layout_in, settings_for
from flare_common.protocol.buffers import read_buffers, rounded, write_buffers
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings

log = logging.getLogger(__name__)

DELTA_SAMPLE = 4096
KeepBlock = Callable[[int, bytes], None]
Decode = Callable[[bytes, int], Entries]


def settings_in(brief: wire.Brief) -> TrainingSettings:
    try:
        return TrainingSettings.model_validate_json(brief.settings)
    except ValueError as error:
        raise FlareError(
            "The server sent settings that this device does not know. Upgrade flare-fl here."
        ) from error


class RunState:
    """All that a device holds of one run: its learner, its replica and its residual."""

    def __init__(
        self, brief: wire.Brief, learner: Learner, allocate: Callable[[int], Tensor]
    ) -> None:
        self.learner = learner
        self.layout = learner.weights.layout
        self.brief = wire.Brief()
        self.rebrief(brief)
        self.replica = self.first_replica(allocate(self.layout.size))
        kept = self.layout.size if self.compressor.keeps_residual else 0
        self.residual = Residual(allocate(kept).zero_())
        self.forget_delta()
        self.whole = False
        """The replica matched the last digest it was given."""
        self.buffers: dict[str, Tensor] | None = None
        """The fleet's pooled buffers, if they have come for the replica's round."""

    def first_replica(self, values: Tensor) -> Replica:
        """Round 0 in the memory of `values`, as far as this device's `model()` gives it."""
        round_to(self.grids, values.copy_(self.learner.weights.flat), self.layout)
        return Replica(self.learner.weights, values)

    def rebrief(self, brief: wire.Brief) -> None:
        if brief == self.brief:
            return
        settings = settings_in(brief)
        if difference := self.layout.difference(layout_in(brief), "the server's"):
            raise FlareError(
                f"This device's model differs from the server's: {difference}. "
                "Give both the same task."
            )
        if brief.task_digest and self.learner.task_digest not in ("", brief.task_digest):
            log.warning("The task's file differs from the server's, and status will say so.")
        self.algorithm = find_algorithm(settings.algorithm)
        self.grids = grids_in(brief, self.layout)
        self.brief, self.settings = brief, settings
        self.compressor = self.algorithm.compressor(self.layout, settings)

    def follow(
        self, request: wire.Request, keep_block: KeepBlock, decode: Decode = codec.decode
    ) -> None:
        """Apply what the request brings. `keep_block` stores blocks that a save leaves out."""
        replica = self.replica
        start = request.round - len(request.deltas)
        should_match = self.whole and start == replica.round
        if start < replica.round:
            self._start_over("The server is back at an earlier round")
        if request.round != replica.round:
            self.buffers = None
        replica.round = start
        for payload in request.deltas:
            before = replica.digest
            replica.apply(delta := decode(payload, self.layout.size))
            if delta.indices is not None:
                self.learner.weights.follow(replica.values, delta.indices, before, replica.digest)
            self.compressor.see_delta(self.residual.values, delta)
        if request.deltas:
            self.remember_delta(request.deltas[-1], delta)
        for block in request.blocks:
            self.write_block(block.number, read_block(block, self.layout, self.grids), keep_block)
        if request.HasField("buffers"):
            self.buffers = read_buffers(request.buffers, self.layout)
        self.whole = request.HasField("digest") and request.digest == replica.digest
        if should_match and request.HasField("digest") and not self.whole:
            self._start_over("The replica differs from the server's model")

    def remember_delta(self, payload: bytes, delta: Entries) -> None:
        """The algorithm gets a sample of the last delta, and a save holds its payload."""
        self.last_delta = _sample(delta)
        self.last_payload = payload if self.last_delta else b""

    def forget_delta(self) -> None:
        self.last_delta, self.last_payload = None, b""

    def write_block(self, number: int, data: bytes, keep_block: KeepBlock) -> None:
        self.forget_delta()
        self.replica.write_block(number, data)
        if self.layout.blocks[number].tensor.role is not Role.TRAINED:
            keep_block(int(self.replica.digests[number]), data)

    def train(self, job: wire.Train, check_allowed: Callable[[], None]) -> wire.Reply:
        residual, compressor = self.residual, self.compressor
        settings = self.algorithm.settings_at(settings_for(job, self.settings), job.loss_ratio)
        if settings is not self.settings:
            compressor = self.algorithm.compressor(self.layout, settings)
        if job.counted < residual.counted:
            self._start_over("The server has lost updates that it had counted", job.counted)
        elif job.recovery.complete:
            residual.recover(compressor, job.recovery.updates)
        elif job.HasField("recovery"):
            residual.clear(job.counted)
        knows_its_spending = self.learner.hear(job)
        if not residual.hear(job.counted):
            if compressor.keeps_residual:
                log.warning(
                    "This device saved nothing after round %d, so its unsent work since is lost.",
                    residual.trained,
                )
            return wire.Reply(forgot_since=residual.counted)
        if not knows_its_spending:
            return wire.Reply(forgot_since=residual.counted)
        update = residual.pending
        repeated = update and update.round == self.replica.round + 1
        if not (update and repeated and len(update.payload) <= compressor.limit):
            residual.take_back(compressor)
            check_allowed()
            update = self.next_update(compressor)
        sent = wire.Update(payload=update.payload, loss=update.loss, residual_norm=residual.norm())
        sent.examples = min(update.examples, 2**32 - 1)
        sent.start_loss, sent.data_scale = update.clues
        sent.metrics.update(update.metrics if job.wants_metrics else {})
        self.learner.declare(sent, settings)
        return wire.Reply(update=sent)

    def next_update(self, compressor: Compressor) -> Update:
        weights, residual, k = self.learner.weights, self.residual, self.replica.round + 1
        vectors, since = (weights.flat, self.replica.values, residual.values), k - residual.trained
        model = weights.parameters, self.layout, compressor.settings
        local = LocalRound(k, *vectors, max(1, since), *model, residual.memory, self.last_delta)
        try:
            update = local_round(
                local, self.learner, self.algorithm, compressor, self.replica.digest
            )
        except DivergedError:
            residual.memory.clear()
            raise
        residual.trained, residual.pending = k, update
        return update

    def calibrate(self) -> wire.Reply:
        self.learner.weights.load(self.replica.values)
        buffers = self.learner.calibrate(self.replica.round, self.settings)
        return wire.Reply(buffers=write_buffers(rounded(buffers, self.layout), self.layout))

    def validate(self, job: wire.Validate) -> wire.Reply:
        self.load_model()
        scores = self.learner.validate(self.replica.round, settings_for(job, self.settings))
        totals = {k: wire.Scores.Total(sum=s, count=c) for k, (s, c) in scores.totals.items()}
        sent = wire.Scores(totals=totals, examples=scores.examples, states=scores.states)
        return wire.Reply(scores=sent)

    def load_model(self) -> None:
        self.learner.weights.load(self.replica.values, self.buffers)

    def _start_over(self, cause: str, counted: int = 0) -> None:
        log.warning("%s, so this device drops its unsent work.", cause)
        self.residual.clear(counted)


def _sample(delta: Entries) -> Entries | None:
    if delta.indices is None:
        return None
    every = 1 + len(delta) // DELTA_SAMPLE
    return replace(
        delta, indices=delta.indices[::every].copy(), values=delta.values[::every] * every
    )
