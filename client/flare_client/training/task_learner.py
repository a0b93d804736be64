"""Local training of a task's model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from flare_client.training.learner import DivergedError, FreshData, SittingOut, Trained
from flare_common.algorithms.base import Guide
from flare_common.errors import FlareError
from flare_common.learning.batches import load_data, make_batch
from flare_common.learning.evaluation import Totals, evaluate
from flare_common.model.layout import Role
from flare_common.model.torch_internals import Norm
from flare_common.model.weights import Weights, best_processor
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from flare_common.site import Site
from flare_common.task import Task, installed_task, seeded

CALIBRATION_BATCHES = 8
LARGEST_LOSS = torch.finfo(torch.float32).max
"""The wire carries no more."""
BLOWN_UP = 1e6


class TaskLearner:
    """Runs a task's own functions on one device's data."""

    def __init__(
        self,
        task: Task,
        site: Site,
        weights: Weights,
        seed: int,
        stop: threading.Event | None = None,
        sharers: int = 1,
    ) -> None:
        self.weights = weights
        self._task = task
        self._site = site
        self._seed = seed
        self._stop = stop or threading.Event()
        self._sharers = sharers
        self._carried: dict[str, Tensor] = {}
        """Buffers that training reads, such as a moving average, as the last round left them."""
        self._train_data = self._fresh(task.train_data)
        self._validation_data = self._fresh(task.validation_data or (lambda site: []))

    @torch.enable_grad()
    def train(self, round: int, settings: TrainingSettings, guides: Sequence[Guide]) -> Trained:
        model, losses, learnt = self.weights.model, [], False
        with self._train_data.reading() as data, seeded(*self._key(round)):
            self._resume_training()
            optimizer = self._optimizer(settings.lr, guides)
            try:
                for step, batch in enumerate(self._batches(data, round, settings, settings.steps)):
                    loss = self._task.loss(model, batch)
                    losses.append(loss.item())
                    if not abs(losses[-1]) <= LARGEST_LOSS:
                        raise DivergedError(f"the loss is {losses[-1]} at step {step + 1}")
                    if loss.requires_grad:
                        loss.backward()
                        learnt = True
                    self._step(optimizer, guides, step)
            finally:
                model.zero_grad()
            # The server sees only a round's mean, so it cannot tell if the very first blows up.
            first, *later = losses
            if min(later, default=0) > BLOWN_UP * max(abs(first), 1):
                raise DivergedError(f"one step took the loss from {first:.3g} to {later[0]:.3g}")
            if not learnt:
                raise SittingOut("its loss has no gradient, so is detached or constant")
            changed = self._changed(Role.BUFFER)
            if all(buffer.isfinite().all() for buffer in changed.values()):
                self._carried = {name: buffer.detach().clone() for name, buffer in changed.items()}
            return Trained(sum(losses) / len(losses), len(data), {})

    @torch.no_grad()
    def calibrate(self, round: int, settings: TrainingSettings) -> dict[str, Tensor]:
        weights = self.weights
        self._resume_training()
        norms = {m: m.momentum for m in weights.model.modules() if isinstance(m, Norm)}
        try:
            with self._train_data.reading() as data, seeded(*self._key(round)):
                batches = self._batches(data, round, settings, CALIBRATION_BATCHES)
                for seen, batch in enumerate(batches, start=1):
                    for norm in norms:
                        norm.momentum = 1 / seen  # The plain mean over these batches.
                    self._task.loss(weights.model, batch)
        finally:
            for norm, momentum in norms.items():
                norm.momentum = momentum
        return self._changed(Role.BUFFER, Role.STATISTIC)

    def validate(self, round: int, settings: TrainingSettings) -> Totals:
        with self._validation_data.reading() as data, seeded(*self._key(round)):
            return evaluate(self._task, self.weights, data, settings.batch_size)

    @torch.no_grad()
    def _resume_training(self) -> None:
        self.weights.train_mode()
        for name, buffer in self._carried.items():
            self.weights.model.get_buffer(name).copy_(buffer)

    def _changed(self, *roles: Role) -> dict[str, Tensor]:
        weights = self.weights
        buffers = {spec.name: weights.tensor(spec) for spec in weights.layout.having(*roles)}
        return {
            name: now
            for name, now in buffers.items()
            if not now.allclose(weights.origin[name], rtol=0, atol=0, equal_nan=True)
        }

    @torch.no_grad()
    def _step(self, optimizer: Optimizer, guides: Sequence[Guide], step: int) -> None:
        with self.weights.precise():
            for guide in guides:
                guide.before_step(step)
            optimizer.step()
            for parameter in self.weights.parameters:
                parameter.grad = None
            for guide in guides:
                guide.after_step(step)

    def _optimizer(self, lr: float | None, guides: Sequence[Guide]) -> Optimizer:
        with self.weights.precise():
            optimizer = self._task.optimizer(self.weights.model, self._site)
            if lr is not None:
                first = optimizer.param_groups[0]["lr"]
                for group in optimizer.param_groups:
                    group["lr"] = lr * (group["lr"] / first) if first else lr
            places: dict[Tensor, int] = {p: at for at, p in enumerate(self.weights.parameters)}
            for guide in guides:
                guide.attach(optimizer, places)
        return optimizer

    def _batches(
        self, data: Any, round: int, settings: TrainingSettings, count: int
    ) -> Iterator[Any]:
        for indices in draw_batches(len(data), settings.batch_size, count, self._key(round)):
            if self._stop.is_set():
                raise SittingOut("it is stopping")
            yield make_batch(self._task, data, indices, self.weights.processor)

    def _key(self, round: int) -> tuple[int, ...]:
        return self._seed, self._site.index, round

    def _fresh(self, load: Callable[[Site], Any]) -> FreshData:
        return FreshData(lambda: load_data(load, self._site, self._seed), sharers=self._sharers)


def draw_batches(
    examples: int, batch_size: int, count: int, key: tuple[int, ...]
) -> Iterator[list[int]]:
    """Full batches that repeat no example until the data runs out."""
    generator = np.random.default_rng(key)
    size = min(batch_size, examples)
    while count:
        batches = min(count, examples // size)
        count -= batches
        for batch in generator.choice(examples, (batches, size), replace=False).tolist():
            # BatchNorm cannot train on one example, and the mean loss of two copies is the same.
            yield batch * 2 if size == 1 < batch_size else batch


def open_task_learner(
    task: Task | None,
    site: Site,
    stop: threading.Event | None,
    brief: wire.Brief,
    settings: TrainingSettings,
) -> TaskLearner:
    """Build the model of `task`, or else of the installed task that the brief names."""
    if settings.app:
        raise FlareError("The server runs a Flower app. Name its ClientApp with --app MODULE:ATTR.")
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
    weights = Weights(task.seeded_model(site, settings.seed), best_processor())
    return TaskLearner(task, site, weights, settings.seed, stop)
