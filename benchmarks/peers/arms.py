"""What is compared. docs/measurements/comparison.md says how the steps were chosen."""

from dataclasses import dataclass, replace

TARGET = 0.95
RATE = 256_000 / 8
ROUND_TRIP = 0.3
STEPS = 4
EPOCH = 19
OURS = "flare-fl"


@dataclass(frozen=True)
class Arm:
    name: str
    system: str
    steps: int = STEPS
    quantisation: str = ""
    quick_polls: bool = False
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
        return self.ours, self.steps, self.quantisation

    @property
    def tuned(self):
        """Whether it goes beyond what the tutorials do."""
        return self.steps > EPOCH or bool(self.quantisation) or self.quick_polls


def slowed(arm, **changes):
    return replace(arm, name=f"{arm.name}-slow", slow=True, **changes)


flare = Arm("flare", OURS)
flare_epoch = Arm("flare-epoch", OURS, EPOCH)
nvflare = Arm("nvflare", "nvflare")
nvflare_small = Arm("nvflare-small", "nvflare", 10 * EPOCH, quantisation="adaquant")
flower = Arm("flower", "Flower", rounds=2)

USUAL = [
    flare,
    flare_epoch,
    nvflare,
    Arm("nvflare-epoch", "nvflare", EPOCH),
    Arm("nvflare-quick", "nvflare", 5 * EPOCH, quick_polls=True),
    nvflare_small,
    flower,
    Arm("flower-epochs", "Flower", 10 * EPOCH),
    *map(slowed, (flare, flare_epoch, nvflare_small)),
    *(slowed(arm, rounds=2, mostly_waits=True) for arm in (nvflare, flower)),
]
ON_REQUEST = [
    Arm("flare-supernode", f"{OURS} on SuperNodes", rounds=3),
    Arm("flare-epochs", OURS, 5 * EPOCH),
    Arm("flower-epoch", "Flower", EPOCH, rounds=2),
]
ARMS = {arm.name: arm for arm in USUAL + ON_REQUEST}
