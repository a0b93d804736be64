"""`flare` with one part taken out, as an algorithm that a run can name."""

from dataclasses import replace

from flare_common.algorithms import BUILT_IN, flare_with
from flare_common.algorithms.flare import guides
from flare_common.algorithms.flare.parameters import Parameters

PARTS = {
    "pull": {"pull": 0},
    "step-limit": guides.StepLimit,
    "warm-adam": guides.WarmAdam,
    "ranking": guides.NoteSquares,
    "spreading": {"quiet": 1e6},
    "decay": {"device_decay": 1, "server_decay": 1},
    "giving-way": {"overruled": 0},
    "lone-gain": {"lone_gain": 1},
    "damping": {"most_halvings": 0},
    "stretch": {"first_stretch": 1, "most_stretch": 1},
    "turns": {"turn_cost": 0},
    "slope": guides.Slope,
}


def without(part):
    """Returns the new algorithm's name."""
    change, name = PARTS[part], f"without-{part}"
    algorithm = flare_with(Parameters(**change) if isinstance(change, dict) else Parameters())
    BUILT_IN[name] = replace(
        algorithm, guides=[g for g in algorithm.guides if g.func is not change]
    )
    return name
