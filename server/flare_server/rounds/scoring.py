"""Turning the server's test data and the devices' reports into a round's metrics."""

import logging
import math
from collections.abc import Iterable

from flare_common.errors import printable
from flare_common.learning import evaluation
from flare_common.learning.batches import count_examples, load_data
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.task import seed_everything
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

MOST_METRICS = 64


class Scorer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._data = None
        if run.task.test_data is not None:
            # Loaded before any device trains, so that a fault in it shows at once.
            self._data = load_data(run.task.test_data, run.site, run.settings.seed)
            if not count_examples(self._data):
                log.warning("test_data() holds no examples, so the server scores nothing.")

    def metrics(self, reports: Iterable[wire.Scores]) -> dict[str, float | None]:
        """The test metrics, then the devices'. Those are prefixed if there are both."""
        prefix = "" if self._data is None else "validation_"
        pooled = evaluation.means(evaluation.add(map(_totals, reports)))
        validation = {prefix + name: pooled[name] for name in sorted(pooled)[:MOST_METRICS]}
        metrics = self._test() | validation
        return {name: value if math.isfinite(value) else None for name, value in metrics.items()}

    def _test(self) -> dict[str, float]:
        run = self._run
        if self._data is None:
            return {}
        run.weights.load(run.model.replica.values, run.buffers)
        seed_everything(run.settings.seed)
        try:
            totals = evaluation.evaluate(run.task, run.weights, self._data, run.settings.batch_size)
        except Exception:  # The task's own code must not cost the run.
            log.exception("Evaluation failed in round %d. Training goes on.", run.round)
            return {}
        return evaluation.means(totals)


def _totals(scores: wire.Scores) -> evaluation.Totals:
    return {
        printable(name, 64): (total.sum, total.count)
        for name, total in scores.totals.items()
        if math.isfinite(total.sum) and 0 < total.count < math.inf
    }
