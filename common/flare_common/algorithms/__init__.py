"""The algorithms, each a small composition of the same parts."""

from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points

from flare_common.algorithms import baselines
from flare_common.algorithms.base import Algorithm as Algorithm
from flare_common.algorithms.flare.delta import CappedDelta
from flare_common.algorithms.flare.guides import NoteSquares, Pull, Slope, StepLimit, WarmAdam
from flare_common.algorithms.flare.parameters import Parameters
from flare_common.algorithms.flare.update import WithinBudget
from flare_common.errors import FlareError, suggestion
from flare_common.settings import TrainingSettings

ENTRY_POINTS = "flare.algorithms"


def follow_the_loss(settings: TrainingSettings, loss_ratio: float) -> TrainingSettings:
    """FFL: as the loss falls, send more and take fewer steps, each by its cube root."""
    assert settings.density is not None
    root = loss_ratio ** (1 / 3)
    steps = max(1, round(settings.steps * root))
    return settings.model_copy(update={"steps": steps, "density": min(1, settings.density / root)})


def flare_with(p: Parameters) -> Algorithm:
    guides = tuple(partial(guide, p) for guide in (Slope, WarmAdam, NoteSquares, StepLimit, Pull))
    update, delta = partial(WithinBudget, p), partial(CappedDelta, p)
    return Algorithm(
        update,
        delta,
        guides,
        weighs_by_examples=True,
        discounts_suspects=True,
        norm_limit=p.norm_limit,
    )


EC = Algorithm(baselines.ErrorCorrection, baselines.Mean)
BUILT_IN = {
    "flare": flare_with(Parameters()),
    "flare-paper": replace(EC, guides=(baselines.PaperPull,)),
    "fedavg": Algorithm(baselines.Dense, baselines.Mean, weighs_by_examples=True),
    "ec": EC,
    "ffl": replace(EC, schedule=follow_the_loss),
    "ef21": Algorithm(baselines.EstimateCorrection, baselines.MeanOfEstimates),
    "fedprox": replace(EC, guides=(baselines.Proximal,)),
}


def find_algorithm(name: str) -> Algorithm:
    if name in BUILT_IN:
        return BUILT_IN[name]
    installed = {e.name.lower().replace("_", "-"): e for e in entry_points(group=ENTRY_POINTS)}
    if name not in installed:
        raise FlareError(f"Unknown algorithm {name!r}. {suggestion(name, BUILT_IN | installed)}")
    algorithm = installed[name].load()
    if not isinstance(algorithm, Algorithm):
        raise FlareError(f"The entry point {name} must name a flare_common.algorithms.Algorithm.")
    return algorithm
