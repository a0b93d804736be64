"""Giving a run's learner the protection that the run asks for."""

from dataclasses import dataclass
from pathlib import Path

from flare_client.training.data import lasting_secret
from flare_client.training.learner import Learner
from flare_client.training.task_learner import TaskLearner
from flare_common.errors import UnfitError
from flare_common.privacy.fitness import NO_FLOWER_APP, check_fit_for_privacy, require_opacus
from flare_common.settings import TrainingSettings

LEDGER = "privacy.json"


@dataclass(frozen=True)
class Protection:
    """A device's own terms."""

    max_epsilon: float | None = None
    simulated: bool = False
    """Its work is replayed after a kill, so it must draw the same noise and count it once."""

    def objection(self, learner: Learner | None = None) -> str:
        """It goes by what would do the work, and not by what the server says."""
        if self.max_epsilon is None or (learner and learner.protects_examples):
            return ""
        return "its owner has set --max-epsilon, and the run does not protect each example"

    def protect(
        self, learner: Learner, settings: TrainingSettings, run: bytes, folder: Path
    ) -> Learner:
        if settings.epsilon is None:
            return learner
        if not isinstance(learner, TaskLearner):
            raise UnfitError(NO_FLOWER_APP)
        check_fit_for_privacy(learner.task, learner.weights, settings)
        if settings.privacy_unit == "device":
            return learner
        require_opacus()
        # Only a private run pays for importing Opacus.
        from flare_client.privacy.ledger import Ledger
        from flare_client.privacy.private_learner import PrivateLearner
        from flare_client.privacy.spending import Spending

        ledger = Ledger(None if self.simulated else folder / LEDGER, run)
        replayed = lasting_secret(folder / f"noise-{run.hex()}") if self.simulated else None
        return PrivateLearner(learner, Spending(ledger, self.max_epsilon, replayed))
