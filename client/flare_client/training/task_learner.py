"""Local training of a task's model."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flare_client.training.check_once import CheckOnce
from flare_client.training.data import Cursor, NoExamples, SiteData, Turn
from flare_client.training.learner import DivergedError, Learner, SittingOut, Trained
from flare_client.training.local_work import LocalWork
from flare_client.training.optimizers import CarriedState, Schedule, groups_of
from flare_common.algorithms.base import Guide
from flare_common.errors import FlareError
from flare_common.learning.batches import magnitude, make_batch
from flare_common.learning.evaluation import evaluate, scorers_of
from flare_common.learning.figures import Scores
from flare_common.learning.preflight import check_buffers
from flare_common.learning.randomness import seeded
from flare_common.learning.stepping import Stepper, build_optimizers, innermost
from flare_common.model.layout import Role
from flare_common.model.torch_internals import Norm, uncompiled
from flare_common.model.weights import Weights
from flare_common.protocol import clues
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.task import Task, installed_task

log = logging.getLogger(__name__)

CALIBRATION_BATCHES = 8
LARGEST_LOSS = torch.finfo(torch.float32).max
"""The wire carries no more."""
BLOWN_UP = 1e6


class TaskLearner(Learner):
    """Runs a task's own functions on one device's data."""

    def __init__(
        self,
        task: Task,
        site: Site,
        weights: Weights,
        data: SiteData,
        stop: threading.Event | None = None,
        check: Callable[[], Task] | None = None,
    ) -> None:
        """`check` comes before any work, and gives the task to go on with."""
        self.weights, self.task_digest = weights, task.digest
        self._task, self._site, self._data = task, site, data
        self._stop = stop or threading.Event()
        self._check = check or (lambda: task)
        self._buffers: dict[str, Tensor] = {}
        """Those that training reads, such as a moving average, as the last round left them."""
        self._cursor = Cursor()
        self._drawn = 0
        """The examples that all its rounds have trained on, repeats included."""
        self._carried = CarriedState()
        self._schedule: Schedule | None = None

    @property
    def task(self) -> Task:
        return self._task

    def state(self) -> dict[str, Any]:
        return {
            "personal": {name: tensor.detach() for name, tensor in self.weights.personal.items()},
            "buffers": self._buffers,
            "optimizers": self._carried.saved,
            "position": self._cursor.position,
            "drawn": self._drawn,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._put_personal(state.get("personal", {}))
        self._buffers = state.get("buffers", {})
        self._carried = CarriedState(state.get("optimizers"))
        self._cursor = Cursor(state.get("position", 0))
        self._drawn = state.get("drawn", 0)

    @torch.enable_grad()
    def train(self, round: int, settings: TrainingSettings, guides: Sequence[Guide]) -> Trained:
        work = LocalWork(settings)
        with self._training(round, settings.batch_size, settings.steps) as (batches, examples):
            optimizers = self._optimizers(round, settings.lr)
            stepper, losses = Stepper(self._task, self.weights, optimizers, guides), []
            try:
                for batch in work.limit(batches, examples, self._drawn):
                    losses.append(stepper.step(batch))
                    if not abs(losses[-1]) <= LARGEST_LOSS:
                        raise DivergedError(f"the loss is {losses[-1]} at step {len(losses)}")
                self._check_sound(losses)
            except DivergedError:
                self._carried = CarriedState()
                raise
            if not stepper.learnt:
                raise SittingOut("its loss has no gradient, so is detached or constant")
            self._carried.take(optimizers)
            self._drawn += len(losses) * min(settings.batch_size, examples)
            changed = self._changed(Role.BUFFER)
            if all(buffer.isfinite().all() for buffer in changed.values()):
                self._buffers = {name: buffer.detach().clone() for name, buffer in changed.items()}
            loss = sum(losses) / len(losses)
            told = clues.write_start_loss(losses[0], loss), clues.write_data_scale(magnitude(batch))
            private = stepper.noised or any(o is not innermost(o) for o in optimizers)
            return Trained(loss, examples, {}, stepper.noised, (0, 0) if private else told, private)

    @contextmanager
    def stepping(
        self, round: int, settings: TrainingSettings, guides: Sequence[Guide], key: tuple[int, ...]
    ) -> Iterator[tuple[Any, Stepper]]:
        """A round for a caller that works out the gradients. Yields the data and the stepper."""
        with self._working(key) as data, uncompiled():
            optimizers = self._optimizers(round, settings.lr)
            yield data, Stepper(self._task, self.weights, optimizers, guides)
            self._check_sound([0.0])
            self._carried.take(optimizers)

    def own_optimizers(self) -> list[Optimizer]:
        return build_optimizers(self._task, self.weights, self._site)

    def check_going_on(self) -> None:
        if self._stop.is_set():
            raise SittingOut("it is stopping")

    def calibrate(self, round: int, settings: TrainingSettings) -> dict[str, Tensor]:
        task, model = self._task, self.weights.model
        norms = {m: m.momentum for m in model.modules() if isinstance(m, Norm)}
        job = self._training(round, settings.batch_size, CALIBRATION_BATCHES, learns=False)
        try:
            # Compiled code would be compiled again for each momentum.
            with job as (batches, _), uncompiled(), torch.set_grad_enabled(bool(task.train_step)):
                forward: Callable[[Any], object] = partial(task.loss_of, model)
                if task.train_step:  # Only it knows how the model is called.
                    optimizers = build_optimizers(task, self.weights, self._site)
                    _scale_rates(optimizers, 0, 0)
                    forward = Stepper(task, self.weights, optimizers, ()).step
                for seen, batch in enumerate(batches, start=1):
                    for norm in norms:
                        norm.momentum = 1 / seen  # The plain mean over these batches.
                    forward(batch)
        finally:
            for norm, momentum in norms.items():
                norm.momentum = momentum
        return self._changed(Role.BUFFER, Role.STATISTIC)

    def validate(self, round: int, settings: TrainingSettings) -> Scores:
        try:
            with self._data.validation.reading() as data, seeded(*self._data.key(round)):
                scorers = scorers_of(self._task, self._site, on_device=True)
                totals = evaluate(self._check(), self.weights, data, settings.batch_size, scorers)
                states = scorers.pack() if scorers and scorers.named else b""
                return Scores(totals, len(data), states)
        except NoExamples:  # It has nothing to add, so the fleet's figure does not lack it.
            return Scores({}, 0)

    @contextmanager
    def _training(
        self, round: int, batch_size: int, count: int, learns: bool = True
    ) -> Iterator[tuple[Iterator[Any], int]]:
        """Yield batches, and how many examples there are."""
        key, cursor = self._data.key(round), self._cursor if learns else Cursor()
        with self._working(key, learns) as data:
            yield self._batches(cursor.draw(data, batch_size, count, key)), len(data)

    @contextmanager
    def _working(self, key: tuple[int, ...], learns: bool = True) -> Iterator[Any]:
        """Yield the data, with the model ready to train. Only a whole round leaves a trace."""
        weights, position, whole = self.weights, self._cursor.position, False
        personal = {name: tensor.detach().clone() for name, tensor in weights.personal.items()}
        try:
            with self._data.train.reading() as data, seeded(*key):
                self._check()
                weights.train_mode()
                for name, buffer in self._buffers.items():
                    weights.model.get_buffer(name).detach().copy_(buffer)
                yield data
            whole = learns
        except SittingOut:  # After any other fault a stream goes on, past the example to blame.
            self._cursor = Cursor(position)
            raise
        finally:
            weights.model.zero_grad()
            if not whole:
                self._put_personal(personal)

    def _batches(self, drawn: Iterator[tuple[Any, list[int]]]) -> Iterator[Any]:
        for source, indices in drawn:
            self.check_going_on()
            yield make_batch(self._task, source, indices, self.weights.processor)

    def _optimizers(self, round: int, lr: float | None) -> list[Optimizer]:
        task, site = self._task, self._site
        optimizers = build_optimizers(task, self.weights, site)
        first = optimizers[0].param_groups[0].get("lr")
        if scheduler := task.scheduler:
            if self._schedule is None or round < self._schedule.round:
                with seeded(0):  # What the round draws must not depend on when this is built.
                    idle = build_optimizers(task, self.weights, site)
                    self._schedule = Schedule(idle, lambda optimizer: scheduler(optimizer, site))
            self._schedule.apply(round, optimizers)
        if lr is not None:
            _scale_rates(optimizers, lr, first)
        with self.weights.precise():
            self._carried.give(optimizers)
        return optimizers

    def _check_sound(self, losses: list[float]) -> None:
        # The server sees only a round's mean, so it cannot tell if the very first blows up.
        first, *later = losses
        if min(later, default=0) > BLOWN_UP * max(abs(first), 1):
            raise DivergedError(f"one step took the loss from {first:.3g} to {later[0]:.3g}")
        if any(tensor.isnan().any() for tensor in self.weights.personal.values()):
            raise DivergedError("a personal tensor holds NaN")

    def _put_personal(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self.weights.personal.items():
            if name in values and values[name].shape == tensor.shape:
                tensor.detach().copy_(values[name])
            elif values:
                log.warning("Nothing saved fits the personal '%s', so it starts afresh.", name)

    def _changed(self, *roles: Role) -> dict[str, Tensor]:
        weights = self.weights
        buffers = {spec.name: weights.tensor(spec) for spec in weights.layout.having(*roles)}
        return {
            name: now
            for name, now in buffers.items()
            if not now.allclose(weights.origin[name], rtol=0, atol=0, equal_nan=True)
        }


def _scale_rates(optimizers: list[Optimizer], lr: float, first: float | None) -> None:
    for group in groups_of(optimizers):
        group["lr"] = lr * (group["lr"] / first) if first else lr


def open_task_learner(
    task: Task | None,
    site: Site,
    stop: threading.Event | None,
    brief: wire.Brief,
    settings: TrainingSettings,
    check_once: CheckOnce | None = None,
    turn: Turn | None = None,
) -> TaskLearner:
    """Build the model of `task`, or else of the installed task that the brief names."""
    if settings.app:
        raise FlareError("The server runs a Flower app. Name its ClientApp with --app MODULE:ATTR.")
    if task is None and brief.HasField("pack"):
        raise FlareError(
            f"The server runs {brief.task!r} from a pack. Give flare-client the key that signed "
            "it with --trust, or a copy with --task."
        )
    if task is None and not brief.task_installed:
        raise FlareError(f"The server runs the task file {brief.task!r}. Pass a copy with --task.")
    task = task or installed_task(brief.task)
    if task.installed and brief.task_installed and task.name != brief.task:
        raise FlareError(f"The server runs {brief.task!r}, not {task.name!r}. Leave out --task.")
    if task.version != brief.task_version:
        raise FlareError(
            f"The task is version {task.version!r} here and version {brief.task_version!r} "
            "on the server. Install the server's version."
        )
    site = replace(site, options=settings.task)
    site.state.mkdir(parents=True, exist_ok=True)
    data = SiteData(task, site, settings.seed, turn)
    checked = partial(check_once or CheckOnce(), task, site, settings, data)
    checked()  # Now if there is data, so that the model and its copy are not in memory together.
    weights = task.weights_of(task.seeded_model(site, settings.seed), site)

    def check() -> Task:
        check_buffers(weights, brief.from_init)
        return checked()

    return TaskLearner(task, site, weights, data, stop, check)
