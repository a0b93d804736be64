"""DP-SGD on a task's data. All that the algorithm does afterwards sees only noised values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from flare_client.privacy.estimates import SIGNIFICANT, Estimates, Tallies
from flare_client.privacy.example_gradients import ExampleGradients
from flare_client.privacy.spending import Spending
from flare_client.privacy.stride import agreement, clip_for, plain_rate, stride_for, warmth
from flare_client.training.learner import Learner, SittingOut, Trained
from flare_client.training.task_learner import TaskLearner
from flare_common.algorithms.base import Guide
from flare_common.learning.figures import Scores
from flare_common.privacy.accounting import Mechanism
from flare_common.privacy.noise import (
    NoisySum,
    noisy_count,
    secret_generator,
    sum_spread,
    tally_spread,
)
from flare_common.privacy.opacus_parts import UniformWithReplacementSampler
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings

TALLIES = len(Tallies._fields)
MOSTLY_FAILING = "most of its examples fail, and its own log says why"


class PrivateLearner(Learner):
    """Stands in for a task's learner when the run protects each example."""

    protects_examples = True

    def __init__(self, learner: TaskLearner, spending: Spending) -> None:
        self.weights, self.task_digest = learner.weights, learner.task_digest
        self._learner, self._spending = learner, spending
        self._gradients = ExampleGradients(learner.task, learner.weights)
        self._estimates = Estimates()
        self._own_optimizers = learner.own_optimizers()
        """As the task makes them, so that the `lr` setting and a schedule still scale the steps."""
        self._failing = False

    def state(self) -> dict[str, Any]:
        own = {"estimates": asdict(self._estimates), "draws": self._spending.ledger.draws}
        return self._learner.state() | own

    def restore(self, state: Mapping[str, Any]) -> None:
        self._learner.restore(state)
        self._estimates = Estimates(**state.get("estimates", {}))
        self._spending.ledger.raise_to(state.get("draws", {}))

    def hear(self, job: wire.Train) -> bool:
        return self._spending.hear(job)

    def declare(self, update: wire.Update, settings: TrainingSettings) -> None:
        self._spending.declare(update, settings)

    def train(self, round: int, settings: TrainingSettings, guides: Sequence[Guide]) -> Trained:
        if self._failing:  # Trying again would only spend more.
            raise SittingOut(MOSTLY_FAILING)
        spending, estimates = self._spending, self._estimates
        secret = spending.secret(round)
        generator = secret_generator(*secret, 0)
        with self._learner.stepping(round, settings, guides, (*secret, 1)) as (data, stepper):
            if estimates.variance == math.inf:
                noise = spending.pay_for_count(settings).noise
                estimates.see_count(noisy_count(len(data), noise, generator), noise**2)
            mechanism = spending.pay_for_round(settings, estimates.usable_count)
            tallies = []
            for source, rows in poisson_batches(data, mechanism.rate, settings.steps, generator):
                tallies.append(self._set_gradients(source, rows, mechanism, settings, generator))
                stepper.step_on_gradients()
        self._review(tallies, mechanism)
        return Trained(0.0, math.ceil(estimates.usable_count), {})

    def calibrate(self, round: int, settings: TrainingSettings) -> dict[str, Tensor]:
        return {}

    def validate(self, round: int, settings: TrainingSettings) -> Scores:
        raise NotImplementedError("A private device scores nothing.")

    def _set_gradients(
        self,
        source: Any,
        rows: list[int],
        mechanism: Mechanism,
        settings: TrainingSettings,
        generator: torch.Generator,
    ) -> Tallies:
        """Give each parameter its noised gradient, and return the noised tallies."""
        estimates, parameters = self._estimates, self._gradients.parameters.values()
        batch, noise = mechanism.rate * estimates.usable_count, sum_spread(mechanism.noise)
        all_steps, gain = self._spending.all_steps(settings), 1.0
        run_noise = noise / batch * math.sqrt(all_steps / self._spending.fleet)
        clip = settings.privacy_clip or clip_for(estimates.scale, run_noise)
        total = NoisySum([parameter.shape for parameter in parameters], TALLIES, clip)
        for found in self._gradients.of(source, rows, settings.batch_size):
            self._learner.check_going_on()
            total.tallies += estimates.tally(found.norms, found.losses, found.failed)
            if len(found.norms):
                total.add(found.parts)
        sums, noised = total.release(mechanism.noise, generator)

        if rate := plain_rate(self._own_optimizers, settings.steps):
            agreed = agreement(sums, clip, batch, noise)
            stride = stride_for(estimates.safe_reach, run_noise, agreed)
            gain = stride * warmth(estimates.steps + 1, all_steps) / (rate * clip)
        for parameter, values in zip(parameters, sums, strict=True):
            parameter.grad = values.mul_(gain / batch).to(parameter)
        tallies = Tallies(*noised)
        estimates.see_step(tallies, tally_spread(mechanism.noise, TALLIES), batch)
        return tallies

    def _review(self, steps: list[Tallies], mechanism: Mechanism) -> None:
        sound, passes = sum(step.sound for step in steps), mechanism.rate * len(steps)
        variance = len(steps) * tally_spread(mechanism.noise, TALLIES) ** 2
        variance += passes * (1 - mechanism.rate) * self._estimates.usable_count
        if sound < -SIGNIFICANT * math.sqrt(variance):
            self._failing = True
            raise SittingOut(MOSTLY_FAILING)
        self._estimates.see_count(sound / passes, variance / passes**2)


def poisson_batches(
    data: Any, rate: float, count: int, generator: torch.Generator
) -> Iterator[tuple[Any, list[int]]]:
    """Each takes each example with this probability. A stream is read through once for them all."""
    size = len(data)
    sampler = UniformWithReplacementSampler(
        num_samples=size, sample_rate=rate, generator=generator, steps=count
    )
    if not isinstance(data, IterableDataset):
        return ((data, rows) for rows in sampler)
    batches = [*sampler]
    wanted = {row for rows in batches for row in rows}
    held = {row: example for row, example in enumerate(islice(data, size)) if row in wanted}
    return ((held, [row for row in rows if row in held]) for rows in batches)
