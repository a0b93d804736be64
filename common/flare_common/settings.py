"""The settings of a run."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from flare_common.console.config import Frozen
from flare_common.console.units import Duration, Size
from flare_common.protocol.carrier import SMALLEST_LIMIT

PAPER_DENSITY = 1e-5
PAPER_BYTES_PER_ENTRY = 8
MIN_DEFAULT_UPLINK = 128
MIN_BUDGET = 16
USUAL_STEPS = 4
USUAL_DELTA = 1e-5


def _usable_budget(size: int) -> int:
    if size < MIN_BUDGET:
        raise ValueError(f"the smallest budget is {MIN_BUDGET}B")
    return size


def _usable_plan(size: int) -> int:
    if size < SMALLEST_LIMIT:
        raise ValueError(f"the smallest plan is {SMALLEST_LIMIT // 1000}kB")
    return size


def _a_figures_name(best: str) -> str:
    if not best.removeprefix("-") or best.startswith("--"):
        raise ValueError("name a metric, such as dice, or -rmse where lower is better")
    return best


Budget = Annotated[Size, AfterValidator(_usable_budget)]
PrivacyUnit = Annotated[
    Literal["example", "device"], BeforeValidator(lambda unit: str(unit).strip().lower())
]


class TrainingSettings(Frozen):
    """What devices are told. docs/reference/settings.md describes each."""

    algorithm: Annotated[str, AfterValidator(lambda name: name.lower().replace("_", "-"))] = "flare"
    seed: int = Field(0, ge=0, lt=2**63)
    steps: int = Field(USUAL_STEPS, ge=1)
    most_epochs: float | None = Field(None, gt=0, le=1e9)
    train_for: Duration | None = None
    batch_size: int = Field(32, ge=1)
    lr: float | None = Field(None, gt=0)
    clip: float | None = Field(None, gt=0)
    uplink: Budget | None = None
    downlink: Budget | None = None
    density: float | None = Field(None, ge=0, le=1)
    tau: float = Field(0.05, ge=0)
    tau_decay: float = Field(1.01, ge=1)
    pull_steps: int = Field(1, ge=0)
    mu: float = Field(0.01, ge=0)
    epsilon: float | None = Field(None, ge=0.05, le=1000)
    delta: float = Field(USUAL_DELTA, ge=1e-15, le=0.1)
    privacy_unit: PrivacyUnit = "example"
    privacy_clip: float | None = Field(None, ge=1e-12, le=1e12)
    privacy_batch: int | None = Field(None, ge=1)
    task: dict[str, JsonValue] = Field(default_factory=dict)
    app: str = ""
    """A Flower app's configs, which `FlareStrategy` fills in."""

    @property
    def protects_examples(self) -> bool:
        return self.epsilon is not None and self.privacy_unit == "example"

    def for_model(self, weights: int, tensors: int) -> Self:
        """Fill in the defaults that follow from the model's size."""
        density = self.density
        if density is None and self.uplink is not None:
            # The paper sends one entry of each tensor on top of its density.
            entries = self.uplink / PAPER_BYTES_PER_ENTRY - tensors
            density = min(1.0, max(0.0, entries / weights))
        uplink = self.uplink or max(
            MIN_DEFAULT_UPLINK, round(PAPER_BYTES_PER_ENTRY * PAPER_DENSITY * weights)
        )
        return self.model_copy(
            update={
                "uplink": uplink,
                "downlink": self.downlink or 2 * uplink,
                "density": PAPER_DENSITY if density is None else density,
            }
        )


class Settings(TrainingSettings):
    """What the server alone acts on, too."""

    rounds: int | None = Field(None, ge=1)
    init: Path | None = None
    label: str | None = None
    min_devices: int = Field(1, ge=1)
    min_updates: int = Field(1, ge=1)
    sample: float = Field(1.0, gt=0, le=1)
    plan: Annotated[Size, AfterValidator(_usable_plan)] | None = None
    every: Duration = 0.0
    deadline: Duration | None = None
    suspect_weight: float = Field(0.1, gt=0, le=1)
    absence: Duration | None = None
    processor: str | None = None
    eval_every: int | None = Field(None, ge=1)
    best: Annotated[str, AfterValidator(_a_figures_name)] | None = None
    patience: int | None = Field(None, ge=1)


FIXED_FOR_A_RUN = ("algorithm", "seed", "init", "task", "delta", "privacy_unit")
NEED_EPSILON = ("delta", "privacy_unit", "privacy_clip", "privacy_batch")
