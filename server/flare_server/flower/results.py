"""A run's records as Flower's metrics."""

import math
from collections.abc import Mapping

from flwr.app import MetricRecord
from flwr.serverapp.strategy import Result

from flare_common.learning.figures import FROM_DEVICES
from flare_server.rounds.scoring import Scorer
from flare_server.storage.metrics_file import MetricsFile, Record
from flare_server.storage.run import Run

SIDES = "train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp"


def train_metrics(record: Record) -> MetricRecord:
    keys = "train_loss", "devices", "up_bytes", "down_bytes", "epsilon"
    return MetricRecord({key: record[key] for key in keys if record.get(key) is not None})


class History:
    """A run's `Result`, which holds the rounds before it was resumed too."""

    def __init__(self, run: Run, scorer: Scorer, scored: Mapping[int, MetricRecord]) -> None:
        """`scored` gains what `evaluate_fn` returns. Unlike a record, that may hold lists."""
        self.result = Result()
        self._run, self._scorer, self._scored = run, scorer, scored
        self._round = 0

    def so_far(self) -> Result:
        """With every round up to the last, whose scoring must have finished."""
        run, result = self._run, self.result
        one_behind = self._round and run.round == self._round + 1
        self._round = run.round
        for round in [run.round] if one_behind else [*self._scored]:
            if scores := self._scored.get(round):
                result.evaluate_metrics_serverapp.setdefault(round, MetricRecord(dict(scores)))
        for record in [run.record] if one_behind else MetricsFile(run.folder).records():
            self._add(record)
        if not one_behind:
            for side in SIDES:
                setattr(result, side, dict(sorted(getattr(result, side).items())))
        return result

    def _add(self, record: Record) -> None:
        round, figures, result = record["round"], train_metrics(record), self.result
        result.train_metrics_clientapp.setdefault(round, figures).update(
            {key: figures[key] for key in ("up_bytes", "down_bytes")}  # Evaluation adds to these.
        )
        for name, value in record.get("metrics", {}).items():
            side = result.evaluate_metrics_serverapp
            if not self._scorer.on_server:
                side = result.evaluate_metrics_clientapp
            elif self._scorer.on_devices and name.startswith(FROM_DEVICES):
                side, name = result.evaluate_metrics_clientapp, name.removeprefix(FROM_DEVICES)
            metrics = side.setdefault(round, MetricRecord())
            metrics.setdefault(name, math.nan if value is None else value)
