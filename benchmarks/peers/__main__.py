"""Bytes and time to a target accuracy: flare-fl beside Flower and NVIDIA FLARE, on real sockets.

    make peers
    .venv/bin/python -m benchmarks.peers --data DIR [--job two-labels|cifar]

Finished arms are kept in --out, so the same command resumes.
docs/measurements/comparison.md has the method.
"""

import argparse
import json
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.peers import report
from benchmarks.peers.arms import all_arms, arms_of
from benchmarks.peers.jobs import JOBS
from benchmarks.peers.processes import ROOT, TrialError
from benchmarks.peers.trial import Plan, Trial

POLL = 0.025
UNDER_WAY = 200_000
"""A device that has moved this many bytes is past its start-up, and waits for its link."""


class Shelf:
    """The results of finished arms. One counts only under the terms that it was measured under."""

    def __init__(self, folder, plan):
        self.folder, self._plan = folder, plan

    def get(self, arm):
        path = self.folder / f"{arm.name}.json"
        kept = json.loads(path.read_text()) if path.exists() else {}
        return kept["result"] if kept.get("terms") == self._terms(arm) else None

    def put(self, arm, result):
        draft = self.folder / f"{arm.name}.draft"
        draft.write_text(json.dumps({"terms": self._terms(arm), "result": result}))
        draft.replace(draft.with_suffix(".json"))

    def _terms(self, arm):
        plan = replace(self._plan, data=None)
        return {"arm": asdict(replace(arm, rounds=None)), "plan": asdict(plan)}


def run(arms, plan, shelf, limit, overlap):
    """Measure the arms in turn, and return the names of those that failed."""
    waiting, running, failed = list(arms), [], []

    def may_begin(arm):
        return all(
            overlap and arm.mostly_waits and trial.arm.mostly_waits and trial.moved > UNDER_WAY
            for trial in running
        )

    def attempt(trial, step):
        try:
            if not step():
                return
            shelf.put(trial.arm, trial.result)
        except TrialError as error:
            print(f"{trial.arm.name} failed: {error}. The logs are in {trial.folder}.", flush=True)
            failed.append(trial.arm.name)
        trial.close()
        running.remove(trial)

    with ExitStack() as stack:
        while waiting or running:
            if waiting and may_begin(waiting[0]):
                arm = waiting.pop(0)
                print(f"== {arm.name}, {len(arms) - len(waiting)} of {len(arms)}", flush=True)
                trial = stack.enter_context(Trial(arm, plan, shelf.folder / arm.name, limit))
                running.append(trial)
                attempt(trial, trial.start)
            for trial in list(running):
                attempt(trial, trial.advance)
            time.sleep(POLL)
    return failed


def parse():
    parser = argparse.ArgumentParser("benchmarks.peers", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder that holds the data")
    add("--job", choices=JOBS, default="mnist")
    add("--out", type=Path, default=ROOT / "runs" / "peers", help="for results and logs")
    usual, names = [arm.name for arm in arms_of("mnist")[0]], all_arms("mnist")
    add("--arms", nargs="*", choices=names, default=usual, metavar="ARM", help=", ".join(names))
    add("--again", action="store_true", help="measure these arms even if they are finished")
    add("--whole", action="store_true", help="run these arms to the target, extrapolating none")
    add("--alone", action="store_true", help="never overlap two arms")
    add("--devices", type=int, default=10)
    add("--rounds", type=int, help="stop every arm here, for a quick try")
    add("--eval-steps", type=int, default=20, help="local steps between evaluations")
    add("--limit", type=int, default=900, help="seconds that one arm may take")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    return options


def main():
    options = parse()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    plan = Plan(
        options.job, options.data.absolute(), options.devices, options.eval_steps, options.rounds
    )
    shelf, known = Shelf(options.out.absolute() / plan.job, plan), all_arms(plan.job)
    shelf.folder.mkdir(parents=True, exist_ok=True)

    def finished(arm):
        result = shelf.get(arm)
        return result and not options.again and (result["reached"] or not options.whole)

    arms = [known[name] for name in options.arms if not finished(known[name])]
    if options.whole:
        arms = [replace(arm, rounds=None) for arm in arms]
    failed = run(arms, plan, shelf, options.limit, not options.alone)

    results = {arm: result for arm in known.values() if (result := shelf.get(arm))}
    summaries = report.summarise(results)
    figures = {
        "devices": plan.devices,
        "arms": {arm.name: summary for arm, summary in summaries.items()},
        "ratios": report.ratios(summaries, JOBS[plan.job]),
    }
    (shelf.folder / "comparison.json").write_text(json.dumps(figures, indent=2))
    (shelf.folder / "comparison.md").write_text(
        tables := report.markdown(summaries, JOBS[plan.job])
    )
    print(f"\n{tables}\nWritten to {shelf.folder / 'comparison.md'} and comparison.json.")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
