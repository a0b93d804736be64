"""Which devices are named, in clean fleets and faulty ones, and what mislabelled devices cost.

.venv/bin/python -m benchmarks.suspects.run --data DIR clean|faulty|cost [--only TEXT]
"""

import argparse
import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

import torch
from torch.utils.data import TensorDataset

from flare_common.console.config import combine
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.simulation import simulate
from flare_server.status.reading import RunReader
from rigs.faults import with_fault

HERE = Path(__file__).parent
NARROW = {"task.test_examples": 2000, "task.width": 0.125}
JOBS = {
    "mnist": ("mnist-cnn", 10, NARROW),
    "adam": (HERE.parent / "accuracy/mnist_adam.py", 10, NARROW),
    "text": (HERE.parent / "accuracy/shakespeare_mlp.py", 65, NARROW),
    "regression": (HERE / "friedman.py", 0, {}),
    "full-size": ("mnist-cnn", 10, {"uplink": "112B", "rounds": 300}),
}
SHARDS = {"task.split": "shards"}


def dirichlet(alpha):
    return {"task.split": "dirichlet", "task.alpha": alpha}


@dataclass
class Case:
    job: str
    settings: dict = field(default_factory=dict)
    devices: int = 10
    presence: float = 1.0
    unequal: bool = False
    """Device i keeps only 1 / (i + 1) of its data."""
    fault: str = ""
    faulty: int = 0

    def __str__(self):
        usual = vars(Case(""))
        told = {key: value for key, value in vars(self).items() if value != usual[key]}
        told |= told.pop("settings", {})
        return " ".join(f"{key.removeprefix('task.')}={value}" for key, value in told.items())


CLEAN = [
    Case("mnist"),
    Case("mnist", SHARDS),
    Case("mnist", SHARDS | {"task.shards": 1}),
    Case("mnist", SHARDS, devices=4),
    Case("mnist", SHARDS, devices=30, presence=0.5),
    Case("mnist", SHARDS | {"rounds": 300}, presence=0.3),
    Case("mnist", SHARDS, unequal=True),
    Case("mnist", SHARDS | {"steps": 16, "uplink": "1kB", "rounds": 50}),
    Case("mnist", dirichlet(0.5)),
    Case("mnist", dirichlet(0.1)),
    Case("mnist", dirichlet(0.03)),
    Case("mnist", dirichlet(0.1), devices=4),
    Case("mnist", dirichlet(0.1), devices=30),
    Case("mnist", {"rounds": 300}, devices=4, unequal=True),
    Case("adam", SHARDS),
    Case("adam", dirichlet(0.1)),
    Case("text"),
    Case("text", devices=4, unequal=True),
    Case("regression", unequal=True),
    Case("regression", {"task.skewed": True}),
]
FAULTS = [
    *(("mnist", fault) for fault in ("permuted", "shifted", "random", "times 10", "noise")),
    *(("adam", fault) for fault in ("shifted", "over 255", "noise")),
    *(("text", fault) for fault in ("permuted", "random", "noise")),
    *(("regression", fault) for fault in ("permuted", "shifted", "random", "times 10", "noise")),
]
FAULTY = [
    *(Case(job, fault=fault, faulty=1) for job, fault in FAULTS),
    Case("mnist", SHARDS, fault="shifted", faulty=1),
    Case("mnist", dirichlet(0.1), fault="permuted", faulty=1),
    Case("mnist", {"steps": 16, "uplink": "1kB", "rounds": 50}, fault="shifted", faulty=1),
    Case("mnist", devices=4, fault="shifted", faulty=1),
    Case("mnist", devices=30, presence=0.5, fault="shifted", faulty=3),
    Case("mnist", presence=0.3, fault="shifted", faulty=1),
    Case("mnist", unequal=True, fault="shifted", faulty=1),
    Case("mnist", {"algorithm": "fedavg"}, fault="shifted", faulty=1),
]
COST = [
    Case(job, {"rounds": 300} | settings, fault="shifted" * bool(faulty), faulty=faulty)
    for job in ("mnist", "full-size")
    for settings, faulty in (({}, 0), ({"suspect_weight": 1}, 3), ({}, 3), (SHARDS, 0))
]


class Named(logging.Handler):
    """The round in which the server's log first names each device."""

    def __init__(self):
        super().__init__()
        self.rounds = {}

    def emit(self, record):
        if "is suspect in round" in record.msg:
            self.rounds.setdefault(*record.args[:2])


def measure(case, seed, data):
    name, classes, usual = JOBS[case.job]
    task = whole = load_task(str(name))

    def less_data(site):
        tensors = whole.train_data(site)[:]
        return TensorDataset(*(tensor[:: site.index + 1] for tensor in tensors))

    if case.unequal:
        task = replace(task, train_data=less_data)
    task = with_fault(task, case.fault, range(case.faulty), classes)
    seeds = {"seed": seed, "task.split_seed": seed, "rounds": 100, "eval_every": 10}
    settings, scores = combine(Settings, task.settings, seeds, usual, case.settings), []

    def note(record):
        if metrics := record.get("metrics"):
            scores.append(metrics.get("accuracy", metrics["loss"]))

    logging.getLogger("flare_server").handlers = [named := Named()]
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        simulate(task, run, settings, case.devices, data, presence=case.presence, on_round=note)
        devices = RunReader(run).read()["devices"]
    at_end = {d["name"]: d["suspicion"] + ", discounted" * d["discounted"] for d in devices}
    found = [
        f"{name} in round {k} ({at_end[name] or 'cleared'})" for name, k in named.rounds.items()
    ]
    print(
        f"{case} seed={seed}: ends at {scores[-1]:.3f}, last five {mean(scores[-5:]):.3f}, "
        f"named {'; '.join(found) or 'nobody'}",
        flush=True,
    )
    return named.rounds.keys() == {f"device-{index}" for index in range(case.faulty)}


def main():
    groups = {"clean": CLEAN, "faulty": FAULTY, "cost": COST}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("group", choices=groups)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default="", help="The cases whose description holds this.")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("flare_client").setLevel(logging.ERROR)
    cases = [case for case in groups[options.group] if options.only in str(case)]
    right = sum(measure(case, options.seed, options.data) for case in cases)
    print(f"In {right} of {len(cases)} runs the faulty devices were named, and no other.")


if __name__ == "__main__":
    main()
