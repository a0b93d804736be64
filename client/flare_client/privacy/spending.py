"""Choosing each round's batch and noise, within the run's ε and the owner's limit."""

from flare_client.privacy.ledger import Ledger
from flare_client.training.learner import SittingOut
from flare_common.learning.randomness import fresh_secret
from flare_common.privacy import accounting
from flare_common.privacy.accounting import Mechanism, cost_of, epsilon_of, rate_step_near
from flare_common.privacy.budget import Budget
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import USUAL_DELTA, TrainingSettings

COUNT_SHARE = 0.01
"""Of the budget, for the first count of the examples."""
RESERVE = 0.5
"""Rounds' worth of budget that is kept back, so that even the last round can be done again."""
ENOUGH_NOISE = 2.0
"""A batch so large that it needs more noise than this gains under 7% in signal over noise."""
LARGEST_BATCH = 512
SPENT = "it has spent this run's ε. Raise --epsilon to go on"


class Spending:
    """Every draw is in the ledger before it is made. The server's figures only shape the plan."""

    def __init__(self, ledger: Ledger, max_epsilon: float | None, replayed: int | None) -> None:
        """A simulated device gives a lasting secret as `replayed`, to redo its work exactly."""
        self.ledger = ledger
        self._max_epsilon, self._replayed = max_epsilon, replayed
        self._told = wire.Privacy()
        self._last: Mechanism | None = None
        self._declared: dict[int, int] = {}
        self._restored = False
        """The ledger was behind, so it may lack an update that never reached the server either."""

    def hear(self, job: wire.Train) -> bool:
        """False if the server knows of draws that the ledger lacks."""
        self._told, before = job.privacy, self._drawn
        self.ledger.raise_to(job.recovery.draws)
        self._restored |= self._drawn > before
        return job.privacy.drawn <= self._drawn

    def declare(self, update: wire.Update, settings: TrainingSettings) -> None:
        draws = self.ledger.draws
        known = self._declared if sum(self._declared.values()) == self._told.drawn else {}
        update.draws.update(dict(draws.items() - known.items()))
        update.epsilon = accounting.rounded_up(self._budget(settings).spent)
        self._declared = draws

    def secret(self, round: int) -> tuple[int, ...]:
        return (self._replayed, round, self._drawn) if self._replayed else (fresh_secret(),)

    def pay_for_count(self, settings: TrainingSettings) -> Mechanism:
        self._plan(settings, 0)  # Nothing is spent on a run that the device would sit out.
        mechanism = self._budget(settings).whole_noise(1 / COUNT_SHARE)
        if not mechanism or not self._budget(settings).allows(mechanism, 1):
            raise SittingOut(SPENT)
        self._check_owners_limit(mechanism, 1)
        self.ledger.charge(mechanism, 1)
        return mechanism

    def pay_for_round(self, settings: TrainingSettings, examples: float) -> Mechanism:
        batch: float | None = settings.privacy_batch
        if batch is None:
            whole = self._budget(settings).whole_noise(self.all_steps(settings))
            enough = examples * ENOUGH_NOISE / whole.noise if whole else 0
            batch = max(settings.batch_size, min(enough, LARGEST_BATCH))
        step = rate_step_near(batch / examples)
        if self._last and abs(step - self._last.rate_step) <= 1:  # The count is noisy.
            step = self._last.rate_step
        self._last = self._plan(settings, step)
        self.ledger.charge(self._last, (1 + self._restored) * settings.steps)
        self._restored = False
        return self._last

    @property
    def fleet(self) -> int:
        return max(1, self._told.fleet)

    @property
    def _drawn(self) -> int:
        return sum(self.ledger.draws.values())

    def all_steps(self, settings: TrainingSettings) -> int:
        return max(1, self._told.rounds) * settings.steps

    def _budget(self, settings: TrainingSettings) -> Budget:
        assert settings.epsilon is not None
        return Budget(settings.epsilon, settings.delta, self.ledger.draws)

    def _plan(self, settings: TrainingSettings, rate_step: int) -> Mechanism:
        left = (max(1, self._told.rounds_left) + self._restored + RESERVE) * settings.steps
        if not (mechanism := self._budget(settings).mechanism(rate_step, left, self._last)):
            raise SittingOut(SPENT)
        self._check_owners_limit(mechanism, left)
        return mechanism

    def _check_owners_limit(self, mechanism: Mechanism, draws: float) -> None:
        if self._max_epsilon is None:
            return
        cost = cost_of(self.ledger.all_draws) + draws * cost_of({mechanism.key: 1})
        if (total := epsilon_of(cost, USUAL_DELTA)) > self._max_epsilon:
            raise SittingOut(
                f"this run would take its ε to {total:.3g}, and its --max-epsilon is "
                f"{self._max_epsilon:g}"
            )
