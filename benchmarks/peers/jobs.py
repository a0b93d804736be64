"""What is learnt, and how far. docs/measurements/comparison.md says where the steps come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from flare_common import Site


@dataclass(frozen=True)
class Job:
    module: str
    target: float
    epoch: int
    """Steps in one pass over a device's data."""
    quickest: int
    """The peers' steps that take least time, and below them those that take fewest bytes."""
    smallest: int
    options: Mapping[str, object] = field(default_factory=dict)
    installed_as: str = ""
    clip: float | None = None
    """For the peers' gradients, where they learn nothing without it."""

    @property
    def task(self):
        return import_module(self.module)

    @property
    def task_flag(self):
        return (
            self.installed_as or Path(__file__).parents[2] / f"{self.module.replace('.', '/')}.py"
        )

    def site(self, data=None, **partition):
        return Site(data and Path(data), options=dict(self.options), **partition)


MNIST = "flare_tasks.mnist_cnn"
JOBS = {
    "mnist": Job(MNIST, 0.95, 19, 95, 190, installed_as="mnist-cnn"),
    "two-labels": Job(MNIST, 0.90, 19, 19, 57, {"split": "shards"}, "mnist-cnn"),
    "cifar": Job(
        "benchmarks.accuracy.cifar_cnn",
        *(0.45, 63, 32, 189),
        {"examples": 20_000, "test_examples": 2000, "width": 0.5},
        clip=2,
    ),
}
