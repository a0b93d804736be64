"""Turning the server's test data and the devices' reports into a round's metrics."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from flare_common.errors import printable
from flare_common.learning import evaluation
from flare_common.learning.batches import count_examples, load_data
from flare_common.model.weights import Weights
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.storage.mounts import reading_data
from flare_common.task import seeded
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

MOST_METRICS = 64
FROM_DEVICES = "validation_"


class Evaluation(NamedTuple):
    """Where a run's models are scored."""

    on_server: Callable[[int, Weights], Mapping[str, float]] | None
    """Scores the model of a round."""
    on_devices: bool


class Scorer:
    """Says which rounds are evaluated, and gives their metrics."""

    def __init__(self, run: Run, given: Evaluation | None = None) -> None:
        self._run = run
        self.on_server, self.on_devices = given or _evaluation_of_task(run)
        self.needs_devices = self.on_devices or bool(run.layout.travelling)

    def due(self, round: int) -> bool:
        settings = self._run.settings
        interval = min(50, max(1, (settings.rounds or 500) // 10))
        if settings.every >= 60:
            interval = min(interval, 10) if self.needs_devices else 1
        return round == settings.rounds or round % (settings.eval_every or interval) == 0

    def metrics(self, from_devices: Mapping[str, float]) -> dict[str, float | None]:
        """The test metrics, then the devices'. Those are prefixed if there are both."""
        prefix, metrics = FROM_DEVICES if self.on_server else "", dict[str, float]()
        try:
            if self.on_server:
                metrics |= self.on_server(self._run.round, self._run.model.loaded())
        except Exception:  # The task's own code must not cost the run.
            log.exception("Evaluation failed in round %d. Training goes on.", self._run.round)
        metrics |= {prefix + name: value for name, value in from_devices.items()}
        return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def pooled(reports: Iterable[wire.Scores]) -> dict[str, float]:
    """Each metric over all the devices' examples."""
    means = evaluation.means(evaluation.add(map(_totals, reports)))
    return {name: means[name] for name in sorted(means)[:MOST_METRICS]}


def _evaluation_of_task(run: Run) -> Evaluation:
    task, settings = run.task, run.settings
    if task.test_data is None:
        return Evaluation(None, task.validation_data is not None)
    # Loaded before any device trains, so that a fault in it shows at once.
    with reading_data(run.site.data):
        data = load_data(task.test_data, run.site, settings.seed)
    if not count_examples(data):
        log.warning("test_data() holds no examples, so the server scores nothing.")

    def test(round: int, weights: Weights) -> dict[str, float]:
        with seeded(settings.seed):
            return evaluation.means(evaluation.evaluate(task, weights, data, settings.batch_size))

    return Evaluation(test, task.validation_data is not None)


def _totals(scores: wire.Scores) -> evaluation.Totals:
    return {
        printable(name, 64): (total.sum, total.count)
        for name, total in scores.totals.items()
        if math.isfinite(total.sum) and 0 < total.count < math.inf
    }
