"""Scoring a round's model on the server, beside the rounds, and pooling the devices' scores."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from torch.jit import ScriptModule

from flare_common.errors import printable
from flare_common.learning import evaluation
from flare_common.learning.batches import count_examples, load_data
from flare_common.learning.preflight import preflight
from flare_common.learning.randomness import seeded
from flare_common.model.weights import Weights
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.storage.mounts import reading_data
from flare_server.aggregation.global_model import ModelAt
from flare_server.storage.metrics_file import Record
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

MOST_METRICS = 64
FROM_DEVICES = "validation_"
QUICK = 0.5
"""The next round waits this long for an evaluation, unless the last one took longer."""
LONGEST_WAIT = 30.0
MOST_WAITING_BYTES = 256_000_000


class Evaluation(NamedTuple):
    """Where a run's models are scored."""

    on_server: Callable[[int, Weights], Mapping[str, float]] | None
    """Scores the model of a round."""
    on_devices: bool


@dataclass
class Scoring:
    """One round's evaluation, from when the devices have given their part."""

    record: Record
    model: ModelAt | None
    """None once it has been passed over, for a newer one."""
    worth_keeping: bool
    from_devices: Mapping[str, float] = field(default_factory=dict)
    coverage: dict[str, int] | None = None
    """How many devices gave those, of how many, and on how many examples."""
    from_server: Mapping[str, float] = field(default_factory=dict)
    since: float = field(default_factory=time.monotonic)


class _Stopped(BaseException):
    pass


class Scorer:
    """Says which rounds are evaluated, and scores their models in the order given."""

    def __init__(self, run: Run, given: Evaluation | None = None, *, beside: bool = False) -> None:
        """With `beside`, that happens in a thread, on a model of its own."""
        self._run = run
        self.on_server, self.on_devices = given or _evaluation_of_task(run)
        self.needs_devices = self.on_devices or bool(run.layout.travelling)
        self.unfinished = 0
        self.quick = True
        self._beside = beside and self.on_server is not None
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._waiting: queue.SimpleQueue[Scoring | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[Scoring] = queue.SimpleQueue()

    def due(self, round: int) -> bool:
        settings = self._run.settings
        interval = min(50, max(1, (settings.rounds or 500) // 10))
        if settings.every >= 60:
            interval = min(interval, 10) if self.needs_devices else 1
        return round == settings.rounds or round % (settings.eval_every or interval) == 0

    def submit(self, scoring: Scoring) -> None:
        self.unfinished += 1
        if not self._beside:
            self._score(scoring, self._run.model.weights)
            return
        if 4 * self._run.layout.size * self._waiting.qsize() > MOST_WAITING_BYTES:
            with suppress(queue.Empty):
                self._pass_over(self._waiting.get_nowait())
        self._waiting.put(scoring)
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="scorer", daemon=True)
            self._thread.start()

    def finished(self, wait: float = 0) -> Iterator[Scoring]:
        with suppress(queue.Empty):
            while self.unfinished:
                scoring, wait = self._finished.get(timeout=wait), 0
                self.unfinished -= 1
                yield scoring

    def metrics(self, scoring: Scoring) -> dict[str, float | None]:
        """The test metrics, then the devices'. Those are prefixed if there are both."""
        prefix = FROM_DEVICES if self.on_server else ""
        metrics = {
            **scoring.from_server,
            **{prefix + k: v for k, v in scoring.from_devices.items()},
        }
        return {name: value if math.isfinite(value) else None for name, value in metrics.items()}

    def close(self) -> None:
        """An evaluation under way ends at its next batch."""
        self._stopped = True
        if self._thread:
            self._waiting.put(None)
            self._thread.join(1)

    def _work(self) -> None:
        weights = None
        with suppress(_Stopped):
            while (scoring := self._waiting.get()) and not self._stopped:
                if time.monotonic() - scoring.since > LONGEST_WAIT and not self._waiting.empty():
                    self._pass_over(scoring)
                else:
                    weights = self._score(scoring, weights)

    def _score(self, scoring: Scoring, weights: Weights | None) -> Weights | None:
        try:
            if self.on_server and (model := scoring.model):
                weights = weights or self._own_weights()
                began = time.monotonic()
                weights.load(model.values, model.buffers)
                scoring.from_server = self.on_server(model.round, weights)
                self.quick = time.monotonic() - began < QUICK
        except Exception:  # The task's own code must not cost the run.
            log.exception(
                "Evaluation failed in round %d. Training goes on.", scoring.record["round"]
            )
        self._finished.put(scoring)
        return weights

    def _pass_over(self, scoring: Scoring | None) -> None:
        if scoring:
            log.info(
                "The server does not score round %d, as it is behind with evaluating.",
                scoring.record["round"],
            )
            scoring.model = None
            self._finished.put(scoring)

    def _own_weights(self) -> Weights:
        run, shared = self._run, self._run.model.weights
        weights = run.task.weights_of(run.task.seeded_model(run.site, run.settings.seed), run.site)
        for name, tensor in weights.origin.items():
            tensor.detach().copy_(shared.origin[name])
        if not isinstance(weights.model, ScriptModule):  # That takes no hooks.
            # A bound method would take this scorer along into a copy of the model.
            weights.model.register_forward_pre_hook(lambda *_: self._unless_stopped())
        return weights

    def _unless_stopped(self) -> None:
        if self._stopped:
            raise _Stopped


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
    check = partial(preflight, task, run.site, settings, data)
    check(scores=False)
    checked = cache(partial(check, trains=False))  # Scoring may be slow, so round 1 does not wait.
    if task.personal:
        log.warning("The server tests with untrained personal tensors. Go by validation_data.")

    def test(round: int, weights: Weights) -> dict[str, float]:
        with seeded(settings.seed):
            totals = evaluation.evaluate(checked(), weights, data, settings.batch_size)
        return evaluation.means(totals)

    return Evaluation(test, task.validation_data is not None)


def _totals(scores: wire.Scores) -> evaluation.Totals:
    return {
        printable(name, 64): (total.sum, total.count)
        for name, total in scores.totals.items()
        if math.isfinite(total.sum) and 0 < total.count < math.inf
    }
