"""A run's records as Flower's metrics."""

import math
from collections.abc import Iterable

from flwr.app import MetricRecord
from flwr.serverapp.strategy import Result

from flare_common.learning.figures import FROM_DEVICES
from flare_server.rounds.scoring import Scorer
from flare_server.storage.metrics_file import MetricsFile, Record
from flare_server.storage.run import Run


def train_metrics(record: Record) -> MetricRecord:
    keys = "train_loss", "devices", "up_bytes", "down_bytes", "epsilon"
    return MetricRecord({key: record[key] for key in keys if record.get(key) is not None})


def add_records(result: Result, records: Iterable[Record], scorer: Scorer) -> None:
    """Fill in what `result` lacks of these rounds."""
    for record in records:
        round, figures = record["round"], train_metrics(record)
        result.train_metrics_clientapp.setdefault(round, figures).update(
            {key: figures[key] for key in ("up_bytes", "down_bytes")}  # Evaluation adds to these.
        )
        for name, value in record.get("metrics", {}).items():
            side = result.evaluate_metrics_serverapp
            if not scorer.on_server:
                side = result.evaluate_metrics_clientapp
            elif scorer.on_devices and name.startswith(FROM_DEVICES):
                side, name = result.evaluate_metrics_clientapp, name.removeprefix(FROM_DEVICES)
            metrics = side.setdefault(round, MetricRecord())
            metrics.setdefault(name, math.nan if value is None else value)


def add_history(result: Result, run: Run, scorer: Scorer) -> None:
    """Add every round, those before the run was resumed among them, and put them in order."""
    add_records(result, MetricsFile(run.folder).records(), scorer)
    for name in (
        "train_metrics_clientapp",
        "evaluate_metrics_clientapp",
        "evaluate_metrics_serverapp",
    ):
        setattr(result, name, dict(sorted(getattr(result, name).items())))
