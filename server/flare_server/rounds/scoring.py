"""Scoring a round's model on the server, beside the rounds, and recording its figures."""

import difflib
import logging
import math
import queue
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.jit import ScriptModule
from torch.utils.data import Subset

from flare_common.errors import UnfitError
from flare_common.learning.batches import chunks_of, count_examples, load_data
from flare_common.learning.evaluation import evaluate, scorers_of
from flare_common.learning.figures import BATCH_MEAN, FROM_DEVICES, Figures, means
from flare_common.learning.preflight import preflight
from flare_common.learning.randomness import seeded
from flare_common.model.weights import Weights
from flare_common.storage.mounts import reading_data
from flare_server.aggregation.global_model import ModelAt
from flare_server.rounds.patience import Patience
from flare_server.rounds.pooling import Pool
from flare_server.storage.metrics_file import Record
from flare_server.storage.ranking import check_criterion
from flare_server.storage.run import Run

log = logging.getLogger(__name__)

MOST_METRICS = 64
MOST_CELLS = 65_536
QUICK = 0.5
"""The next round waits this long for an evaluation, unless the last one took longer."""
LONGEST_WAIT = 30.0
MOST_WAITING_BYTES = 256_000_000


class Evaluation(NamedTuple):
    """Where a run's models are scored."""

    on_server: Callable[[int, Weights], Figures] | None
    """Scores the model of a round."""
    on_devices: bool


@dataclass
class Scoring:
    """One round's evaluation, from when the devices have given their part."""

    record: Record
    model: ModelAt | None
    """None once it has been passed over, for a newer one."""
    worth_keeping: bool
    from_devices: Figures = field(default_factory=dict)
    coverage: dict[str, int] | None = None
    """How many devices gave those, of how many, and on how many examples."""
    from_server: Figures = field(default_factory=dict)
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
        self.patience = Patience(run, self.on_devices and self.on_server is not None)
        self.pool = Pool(run, self.on_devices)
        self._said: set[str] = set()
        self.unfinished = 0
        self.quick = True
        self.awaited = False
        """Whether the rounds wait for each score, however slow."""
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

    def write_figures(self, scoring: Scoring) -> None:
        """Add the test figures to the record, then the devices', prefixed if there are both."""
        prefix, record = FROM_DEVICES if self.on_server else "", scoring.record
        record["metrics"], tables = {}, {}
        for start, figures in (("", scoring.from_server), (prefix, scoring.from_devices)):
            if len(figures) > MOST_METRICS:
                self._say(f"Only the first {MOST_METRICS} figures are reported.")
            for name, value in islice(figures.items(), MOST_METRICS):
                if not isinstance(value, list):
                    record["metrics"][start + name] = self._number(start + name, value)
                elif (table := np.array(value)).size <= MOST_CELLS:
                    tables[start + name] = np.where(
                        np.isfinite(table), table, np.array(None)
                    ).tolist()
                else:
                    self._say(f"'{name}' is not reported, as it has over {MOST_CELLS:,} cells.")
        if tables:
            record["tables"] = tables
        if scoring.coverage:
            record["coverage"] = scoring.coverage

    def close(self) -> None:
        """An evaluation under way ends at its next batch."""
        self._stopped = True
        if self._thread:
            self._waiting.put(None)
            self._thread.join(1)

    def _number(self, name: str, value: float) -> float | None:
        remedy = "For a figure such as AUC or F1, use scorers(site), or return (sum, count)."
        if name.endswith(BATCH_MEAN):
            self._say(
                f"'{name.removesuffix(BATCH_MEAN)}' depends on how the examples are batched, so it "
                f"is not the whole set's figure, and is reported as '{name}'. {remedy}"
            )
        elif not math.isfinite(value) and not name.endswith("loss"):
            self._say(f"'{name}' is undefined for some batch or device, so it is null. {remedy}")
        return value if math.isfinite(value) else None

    def _say(self, warning: str) -> None:
        if warning not in self._said and len(self._said) < MOST_METRICS:
            self._said.add(warning)
            log.warning("%s", warning)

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
        except Exception as error:  # The task's own code must not cost a deployed run.
            if isinstance(error, UnfitError) and not self._beside:
                raise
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


def _evaluation_of_task(run: Run) -> Evaluation:
    task, settings = run.task, run.settings
    if settings.epsilon is not None and task.validation_data:
        log.warning("With --epsilon devices report no scores, so only test_data is scored.")
        task = replace(task, validation_data=None)
    if task.test_data is None:
        if task.validation_data is None and (settings.best or settings.patience):
            check_criterion(settings.best, ())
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

    def test(round: int, weights: Weights, data: Any = data) -> Figures:
        # The host's threads share the generators, so one seed for all would repeat their draws.
        with seeded(settings.seed, round):
            scorers = scorers_of(task, run.site)
            figures = means(evaluate(checked(), weights, data, settings.batch_size, scorers))
            return figures | (scorers.figures() if scorers and len(data) else {})

    # metrics() may be slow, so round 1 waits for it only to check `best`.
    wanted = settings.best or task.scorers
    if wanted and (first := next(chunks_of(data, settings.batch_size), None)):
        _try_figures(run, lambda: test(0, run.model.loaded(), Subset(*first)))
    return Evaluation(test, task.validation_data is not None)


def _try_figures(run: Run, sample: Callable[[], Figures]) -> None:
    """Before round 1, refuse what cannot be scored and a slip in `best`, from one batch."""
    try:
        with warnings.catch_warnings(action="ignore"):  # One batch may lack a class.
            names = [name for name, value in sample().items() if not isinstance(value, list)]
    except UnfitError:
        raise
    except Exception:  # The first evaluation shows the fault, and checks `best` again.
        return
    names += [FROM_DEVICES + name for name in names if run.task.validation_data]
    best = (run.settings.best or "").lstrip("-")
    # One batch need not show every figure, so only a near miss is certain to be a slip.
    if best and names and (not run.task.metrics or difflib.get_close_matches(best.lower(), names)):
        check_criterion(best, names)
