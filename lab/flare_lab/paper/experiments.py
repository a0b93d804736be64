"""The paper's experiments (Greidi and Cohen, arXiv 2312.13795), each at two scales."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Values = Mapping[str, Any]

EVERY_ALGORITHM = ("flare", "flare-paper", "ec", "fedavg", "fedprox", "ef21", "ffl")
MAIN_ALGORITHMS = EVERY_ALGORITHM[:4]
SPARSE_ALGORITHMS = EVERY_ALGORITHM[:3]


@dataclass(frozen=True)
class Case:
    """One variation of an experiment."""

    settings: Values = field(default_factory=dict)
    presence: float = 1.0


@dataclass(frozen=True)
class Experiment:
    """Every algorithm on every case."""

    task: str
    devices: int
    full: Values
    small: Values
    """What changes in the scaled-down form."""
    algorithms: tuple[str, ...] = EVERY_ALGORITHM
    cases: Mapping[str, Case] = field(default_factory=lambda: {"paper": Case()})


SMALL_FC = {
    "rounds": 100,
    "density": 0.00056,  # As many entries as the full model sends. Fewer leave it at chance.
    "task.width": 0.1,
    "task.test_examples": 2000,
}
SMALL_CNN = {"rounds": 60, "batch_size": 32, "task.width": 0.25, "task.test_examples": 2000}
SMALL_VGG = {
    "rounds": 60,
    "steps": 8,
    "batch_size": 32,
    "task.width": 0.125,
    "task.examples": 8000,
    "task.test_examples": 2000,
}
SMALL_GRU = {
    "rounds": 40,
    "steps": 4,
    "lr": 0.3,  # At the paper's rate, so few rounds teach it only the commonest character.
    "task.width": 0.0625,
    "task.test_examples": 20_000,
}
THOUSAND_ROUNDS = {"rounds": 1000}

EXPERIMENTS = {
    "fc": Experiment("mnist-fc", 10, THOUSAND_ROUNDS, SMALL_FC),
    "cnn": Experiment("mnist-cnn-paper", 10, THOUSAND_ROUNDS, SMALL_CNN | {"rounds": 200}),
    "vgg11": Experiment("cifar-vgg11", 4, THOUSAND_ROUNDS, SMALL_VGG),
    "vgg16": Experiment("cifar-vgg16", 4, THOUSAND_ROUNDS, SMALL_VGG),
    "vgg19": Experiment("cifar-vgg19", 4, THOUSAND_ROUNDS, SMALL_VGG),
    "gru": Experiment("shakespeare-gru", 10, {"rounds": 6000}, SMALL_GRU),
    "local-steps": Experiment(
        "mnist-cnn-paper",
        10,
        THOUSAND_ROUNDS,
        SMALL_CNN,
        SPARSE_ALGORITHMS,
        {f"steps-{steps}": Case({"steps": steps}) for steps in (1, 2, 4, 8, 16, 32)},
    ),
    "sparsity": Experiment(
        "mnist-fc",
        10,
        THOUSAND_ROUNDS,
        SMALL_FC,
        SPARSE_ALGORITHMS,
        {f"{share}%": Case({"density": share / 100}) for share in (1, 0.1, 0.01, 0.001)},
    ),
    "skewed": Experiment(
        "mnist-fc",
        10,
        THOUSAND_ROUNDS,
        SMALL_FC,
        MAIN_ALGORITHMS,
        {
            "two-labels": Case({"task.split": "shards"}),
            "dirichlet-0.5": Case({"task.split": "dirichlet", "task.alpha": 0.5}),
            "dirichlet-0.1": Case({"task.split": "dirichlet", "task.alpha": 0.1}),
        },
    ),
    "absent": Experiment(
        "mnist-fc",
        10,
        THOUSAND_ROUNDS,
        SMALL_FC,
        SPARSE_ALGORITHMS,
        {f"{present}-of-10": Case(presence=present / 10) for present in (7, 5, 3)},
    ),
}
