"""What the journal records of a run as a whole."""

from dataclasses import dataclass, field
from typing import Any, Literal

from flare_server.planning.schedule import Schedule


@dataclass(slots=True)
class Facts:
    """Each is stored as JSON under its name. A journal that lacks one gets the default."""

    run: str = ""
    """The run's random identity, in hex."""
    task: str = ""
    task_version: str = ""
    task_digest: str = ""
    """Of the task's file, which may change in mid-run."""
    task_source: str = ""
    """The task's file or installed name, and below it --data, for exporting."""
    data: str = ""
    layout: str = ""
    """The model's tensors and the rounding of its first weights, as a brief in hex."""
    origin: str = ""
    """The digests of the first model's blocks, in hex."""
    base: str = ""
    """The fingerprint of the frozen tensors."""
    ranked_by: list[str] = field(default_factory=list)
    out_of_patience: bool = False
    """It has ended before `rounds`, and stays so while `best` and `patience` do."""
    trained_weights: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    changed: dict[str, Any] = field(default_factory=dict)
    """Settings that have changed since the last round."""
    state: Literal["waiting", "running", "complete", "stopped", "diverged"] = "waiting"
    cause: str = ""
    """Why it diverged."""
    paused: bool = False
    notice: str = ""
    """What the operator should know of the run just now."""
    attendance: list[int] = field(default_factory=list)
    """How many devices could train, in each of the last rounds."""
    gateways: list[dict[str, Any]] = field(default_factory=list)
    """Those on the broker, each a `GatewayState`."""
    resumed_after: list[int] = field(default_factory=list)
    """The rounds after which a server started. The gap after one is not running time."""
    forgotten: int = 0
    """The last round whose updates and record the journal no longer holds."""
    first_loss: float | None = None
    first_start_loss: float | None = None
    """The first model's, before any device's step."""
    draws: dict[int, int] = field(default_factory=dict)
    """Under `privacy_unit=device`: the server's noisy sums by mechanism, the newest last."""
    update_clip: float = 0.0
    usual_norm: float = 0.0
    peak_norm: float = 0.0
    unreported_down_bytes: int = 0
    """Sent in a round that a stop cut short. It is asked again, but they are not sent again."""
    schedule: Schedule = field(default_factory=Schedule)
    train_configs: dict[str, str] = field(default_factory=dict)
    """A strategy's train config as it was given, and as the last two rounds left it."""
