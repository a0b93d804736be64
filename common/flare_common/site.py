"""The place where a task's code runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Site:
    """What a task knows about the device or server that calls it."""

    data: Path | None = None
    """The `--data` path."""
    name: str = "server"
    state: Path = Path()
    """A folder that lasts, for the task's own use."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Plain values from the server's `--set task.KEY=VALUE`."""
    index: int = 0
    """Which of `count` shares of the data is this device's, counted from 0."""
    count: int = 1
    processor: str | None = None
    """The `--processor` that the model is moved to, such as "cuda"."""
    trial: bool = True
    """Random draws follow from the run's seed and `index`. On a real device they are secret."""
