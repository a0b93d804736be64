"""What is compared. docs/measurements/comparison.md says how the steps were chosen."""

from dataclasses import dataclass, replace

from benchmarks.peers.jobs import JOBS

RATE = 256_000 / 8
ROUND_TRIP = 0.3
STEPS = 4
OURS = "flare-fl"


@dataclass(frozen=True)
class Arm:
    name: str
    system: str
    steps: int = STEPS
    uplink: str = ""
    quantisation: str = ""
    quick_polls: bool = False
    tuned: bool = False
    """It goes beyond what the tutorials do."""
    slow: bool = False
    rounds: int | None = None
    """Stop here, and take the rounds to the target from an arm that learns alike."""
    mostly_waits: bool = False

    @property
    def ours(self):
        return self.system.startswith(OURS)

    @property
    def learning(self):
        """Arms that agree in this compute the same models, so need the same rounds."""
        return self.ours, self.steps, self.uplink, self.quantisation


def slowed(arm, **changes):
    return replace(arm, name=f"{arm.name}-slow", slow=True, **changes)


def arms_of(name):
    """The job's usual arms, and those that run only on request."""
    job = JOBS[name]
    # With the steps and the uplink that --every and --plan would choose, but with no waiting.
    ours = [
        Arm("flare", OURS),
        Arm("flare-paced", OURS, 32, tuned=True),
        Arm("flare-planned", OURS, 64, uplink="1kB", tuned=True),
    ]
    nvflare, flower = Arm("nvflare", "nvflare"), Arm("flower", "Flower", rounds=2)
    small = Arm("nvflare-small", "nvflare", job.smallest, quantisation="adaquant", tuned=True)
    usual = [
        *ours,
        nvflare,
        Arm("nvflare-epoch", "nvflare", job.epoch),
        Arm("nvflare-quick", "nvflare", job.quickest, quick_polls=True, tuned=True),
        small,
        flower,
        Arm("flower-epochs", "Flower", job.smallest, tuned=True),
        *map(slowed, ours),
        slowed(small, rounds=3),
        *(slowed(arm, rounds=2, mostly_waits=True) for arm in (nvflare, flower)),
    ]
    on_request = [
        Arm("flare-supernode", f"{OURS} on SuperNodes", rounds=3),
        Arm("flower-epoch", "Flower", job.epoch, rounds=2),
    ]
    return usual, on_request


def all_arms(job):
    return {arm.name: arm for kind in arms_of(job) for arm in kind}
