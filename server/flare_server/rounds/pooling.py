"""Pooling the devices' scores, so that each figure is that of all the examples reported."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping

from flare_common.errors import UnfitError, printable
from flare_common.learning import figures
from flare_common.learning.evaluation import scorers_of
from flare_common.learning.figures import Figures
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.storage.roster import DeviceRecord
from flare_server.storage.run import Run

log = logging.getLogger(__name__)


class Pool:
    """A report is taken whole or not at all, and one that is not counts against the coverage."""

    def __init__(self, run: Run, on_devices: bool) -> None:
        self._run = run
        self._blank = scorers_of(run.task, run.site, on_device=True) if on_devices else None
        self.limit = self._blank.limit if self._blank else 0
        """The most that a report's states may take."""
        if self._blank and (names := self._blank.server_only):
            cause = f"The scorer '{names[0]}' keeps every prediction, so devices cannot pool it."
            remedy = "Use one that keeps sums, such as BinaryAUROC(thresholds=500)."
            if run.task.test_data is None:
                raise UnfitError(f"{cause} {remedy}")
            log.info("%s It runs on test_data alone.", cause)

    def screen(
        self, answers: Mapping[DeviceRecord, wire.Reply], blame: Callable[[DeviceRecord, str], None]
    ) -> None:
        """Take the scores out of those answers that cannot be pooled."""
        replies = {device: reply for device, reply in answers.items() if reply.HasField("scores")}
        scored = [reply.scores for reply in replies.values() if reply.scores.totals]
        # If it is so everywhere, the model is at fault, and the figure must say so.
        some_finite = any(map(_has_finite_loss, scored))
        for device, reply in replies.items():
            try:
                if some_finite and not _has_finite_loss(reply.scores):
                    raise ValueError("its validation loss is not finite")
                if not all(0 <= total.count < math.inf for total in reply.scores.totals.values()):
                    raise ValueError("it sent an impossible count")
                if self._has_states(reply.scores) and self._blank:
                    self._blank.unpack(reply.scores.states)
            except ValueError as error:
                blame(device, f"its scores are left out: {error}")
                reply.ClearField("scores")

    def of_scorers(self, reports: Collection[wire.Scores]) -> Figures:
        # Sorted, so that the order of arrival does not change the rounding.
        packed = sorted(report.states for report in reports if self._has_states(report))
        scorers = scorers_of(self._run.task, self._run.site, on_device=True) if packed else None
        if not (scorers and self._blank):
            return {}
        try:
            scorers.pool(map(self._blank.unpack, packed))
            return scorers.figures()
        except Exception:  # The task's own code must not cost the run.
            log.exception("The devices' scorers do not pool in round %d.", self._run.round)
            return dict.fromkeys(scorers.named, math.nan)

    def _has_states(self, scores: wire.Scores) -> bool:
        return bool(self._blank and self._blank.named and (scores.examples or scores.totals))


def pooled(reports: Iterable[wire.Scores]) -> dict[str, float]:
    """Each metric over all the devices' examples. It is NaN if it is for any of them."""
    totals = (
        {printable(name, 64): (t.sum, t.count) for name, t in scores.totals.items() if t.count > 0}
        for scores in reports
    )
    return dict(sorted(figures.means(figures.add(totals)).items()))


def _has_finite_loss(scores: wire.Scores) -> bool:
    return "loss" not in scores.totals or math.isfinite(scores.totals["loss"].sum)
