"""What the journal holds of a run's pace."""

from dataclasses import dataclass


@dataclass(slots=True)
class Schedule:
    """Enough to go on at the same pace after a restart."""

    wait: float | None = None
    """The seconds that the server really leaves between rounds, where `every` does not tell."""
    seconds: float = 0
    """When the last round's time is up, from the run's start."""
    carrier_bytes: float = 0
    """What the rounds so far have cost a usual device."""
    first_download: int = 0
    """What a device was expected to need before round 1, while the plan is the one it had then."""
    largest_update: int = 0
    """Of the last round."""
    evaluation_bytes: int = 0
    """What the last evaluation cost the device that it cost most."""
