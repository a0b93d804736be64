"""The numbers in `flare`. See docs/reference/algorithms.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parameters:
    """One set serves every model, and none has a unit. k is the round."""

    pull: float = 0.2  # The share of the residual that the first step adds to the weights.
    device_decay: float = 0.99  # The share of a device's residual that outlasts a usual round.
    server_decay: float = 0.98  # The same, of the server's, whose checkpoints are scaled by it.
    most_ageing: float = 16.0  # To a device, more steps count as more usual rounds, up to this.
    overruled: float = 0.4  # The share of a device's that it drops where a delta opposes it.
    steepest_fall: float = 0.15  # The share of the loss that a step may set out to remove.
    quiet: float = 0.3  # In an update, a quiet group of weights counts at most 1 over this.
    norm_limit: float = 5.0  # As `Algorithm.norm_limit`.
    lone_gain: float = 5.0  # The most that the mean is raised where few devices name an entry.
    most_halvings: int = 4  # Of the gain, at a coordinate that swings back and forth.
    first_stretch: float = 3.0  # The stretch multiplies the gain at every coordinate.
    most_stretch: float = 16.0  # On a plateau the slope never turns, and more can saturate a model.
    safe_stretch: float = 3.0  # Where its bound is over this, even a stretch of 1 can go too far.
    unstretched_share: float = 0.01  # The stretch is at most 1 where updates hold this share.
    first_response: float = 3.0  # The stretch's log moves by the slope times this over √k,
    least_response: float = 0.3  # or times this if that is more.
    fitted: float = 0.02  # Of a device's first loss. Below it, the slope pays for any rise.
    turn_cost: float = 6.0  # In slope, for the square of the share of a delta that turned back.
    fleet_overshoot: float = 0.2  # The slope is held this over √updates below zero, being noisy,
    entry_overshoot: float = 1.75  # or this over √candidates if less, since each adds noise.
