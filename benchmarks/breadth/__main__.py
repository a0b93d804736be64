"""The default algorithm against `fedavg`, on many small jobs.

    python -m benchmarks.breadth jobs --data DIR

`jobs` uses default settings. `budgets` raises the uplink, `scales` multiplies a regression's
targets, and `parts` takes each part out of the algorithm. DIR holds MNIST and Shakespeare.
Results are kept in `--folder`, so a command resumes. Empty it when the algorithm changes.
"""

import argparse
import json
import logging
import math
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import torch

from benchmarks.ablation import PARTS, without
from benchmarks.breadth import awkward_jobs, check_jobs, data, design_jobs, later_jobs, unseen_jobs
from flare_common.errors import FlareError
from flare_common.settings import Settings
from flare_lab.paper.results import markdown
from flare_lab.simulation import simulate
from flare_server.storage.metrics_file import MetricsFile

JOBS = design_jobs.JOBS | check_jobs.JOBS | later_jobs.JOBS | awkward_jobs.JOBS | unseen_jobs.JOBS
EVALUATIONS = 20
NEEDS_SGD = {"step-limit": True, "spreading": True, "warm-adam": False, "ranking": False}
BAD = 1.5
"""An evaluation is bad at this many times FedAvg's median error in the second half of its runs."""


@dataclass(frozen=True)
class Bench:
    data: Path
    folder: Path
    seeds: list[int]
    parts: list[str]

    def runs(self, name, job=None, **settings):
        """For each seed a row of errors, and the bytes of a device's mean update."""
        found = [self._run(name, job or JOBS[name], settings | {"seed": s}) for s in self.seeds]
        return np.array([run["errors"] for run in found]), np.mean([run["up"] for run in found])

    def last(self, name, job=None, **settings):
        return self.runs(name, job, **settings)[0][:, -1].mean()

    def ratio(self, name, job=None, **settings):
        return self.last(name, job, **settings) / self.last(name, job, algorithm="fedavg")

    def _run(self, name, job, changes):
        path = self.folder / "-".join([name, *map(str, changes.values())])
        if not path.exists():
            print(path.name, file=sys.stderr)
            usual = {"rounds": job.rounds, "eval_every": job.rounds // EVALUATIONS}
            task, settings = job.task(self.data), Settings(**usual | job.settings | changes)
            with tempfile.TemporaryDirectory() as run:
                try:
                    simulate(task, Path(run), settings, job.devices, presence=job.presence)
                except FlareError as error:
                    print(f"{path.name}: {error}")
                records = MetricsFile(Path(run)).records()
            errors = [r["metrics"].get("error") for r in records if "metrics" in r]
            errors += [None] * (EVALUATIONS - len(errors))
            errors = [math.inf if error is None else error for error in errors]
            up = np.mean([r["up_bytes"] / r["devices"] for r in records])
            path.write_text(json.dumps({"errors": errors, "up": up}), encoding="utf-8")
        return json.loads(path.read_text(encoding="utf-8"))


def jobs(bench, names):
    for name in names:
        dense, ours = bench.runs(name, algorithm="fedavg")[0], bench.runs(name)[0]
        late = [errors[:, EVALUATIONS // 2 :] for errors in (dense, ours)]
        yield {
            "job": name + " (unseen)" * (name in unseen_jobs.JOBS),
            "fedavg": f"{dense[:, -1].mean():.4g}",
            "flare": f"{ours[:, -1].mean():.4g}",
            "ratio": f"{bench.ratio(name):.2f}",
            "bad evaluations": " / ".join(str((e > BAD * np.median(late[0])).sum()) for e in late),
        }


def budgets(bench, names):
    """The error over FedAvg's, and the bytes used, up to the first budget that is dense."""
    for name in names:
        dense = bench.runs(name, algorithm="fedavg")[1]
        row = {"job": name, "128 B": f"{bench.ratio(name):.2f}"}
        for uplink in takewhile((8 * dense).__gt__, (1024 * 8**n for n in count())):
            budget = {"uplink": f"{uplink}B"}
            ratio, used = bench.ratio(name, **budget), bench.runs(name, **budget)[1]
            row[f"{uplink // 1024} KiB"] = f"{ratio:.2f} ({used / uplink:.0%})"
        yield row


def scales(bench, names):
    for unit in (1e-6, 1.0, 1e6):
        job = replace(JOBS["prices"], data=partial(data.prices, unit=unit))
        errors = {a: bench.last(f"prices-{unit:g}", job, algorithm=a) for a in ("fedavg", "flare")}
        yield {"targets times": f"{unit:g}"} | {a: f"{e / unit:.0f}" for a, e in errors.items()}


def parts(bench, names):
    """Each job's error over that of the whole algorithm, where its optimiser uses the part."""
    for part in bench.parts:
        ratios = {
            name: bench.last(name, algorithm=without(part)) / bench.last(name)
            for name in names
            if NEEDS_SGD.get(part) in (None, JOBS[name].uses_sgd)
        }
        if not ratios:
            continue
        yield {
            "without": part,
            "jobs": len(ratios),
            "geometric mean": f"{np.exp(np.log([*ratios.values()]).mean()):.3f}",
        } | {
            label: f"{ratios[name]:.2f} ({name})"
            for label, name in (
                ("most", max(ratios, key=ratios.get)),
                ("least", min(ratios, key=ratios.get)),
            )
        }


def main():
    tables = {table.__name__: table for table in (jobs, budgets, scales, parts)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folder", type=Path, default=Path("runs/breadth"))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    asked = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    asked.folder.mkdir(parents=True, exist_ok=True)
    rows = tables[asked.table](
        Bench(asked.data, asked.folder, asked.seeds, asked.parts), asked.jobs
    )
    print(markdown([*rows]))


if __name__ == "__main__":
    main()
