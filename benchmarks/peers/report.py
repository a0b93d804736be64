"""From the arms' rounds to figures at the target, ratios and tables."""

from itertools import product

from benchmarks.peers.arms import STEPS

GROWING = "seconds", "up", "down"
MEASURES = [
    ("Bytes", "bytes", False),
    ("Loopback time", "seconds", False),
    ("Slow-link time", "seconds", True),
]
ANY = None


def _pairings(job):
    return [
        ("the same steps", STEPS, STEPS),
        ("our default, their one epoch", STEPS, job.epoch),
        ("our default, their best", STEPS, ANY),
        ("our best, their best", ANY, ANY),
    ]


def summarise(results):
    needed = {arm.learning: len(r["rounds"]) for arm, r in results.items() if r["reached"]}
    return {arm: _summary(result, needed.get(arm.learning)) for arm, result in results.items()}


def _summary(result, needed):
    first, last = result["rounds"][0], result["rounds"][-1]
    later = last["round"] - 1
    each = {key: (last[key] - first[key]) / later for key in GROWING} if later else None
    if result["reached"]:
        needed, at_target = last["round"], {key: last[key] for key in GROWING}
    elif needed and each:
        at_target = {key: last[key] + (needed - last["round"]) * each[key] for key in GROWING}
    else:
        at_target = None
    if at_target:
        at_target |= {"rounds": needed, "bytes": at_target["up"] + at_target["down"]}
    return {
        "rounds_run": last["round"],
        "accuracy": last["accuracy"],
        "first_round": {key: first[key] for key in GROWING},
        "later_round": each,
        "at_target": at_target,
        "extrapolated": not result["reached"],
        "memory": result["memory"],
        "processor_seconds": result["processor"],
    }


def ratios(summaries, job):
    """The best peer's cost over ours, for each measure and pairing that has both."""
    found = []
    for (measure, key, slow), (pairing, our_steps, their_steps) in product(
        MEASURES, _pairings(job)
    ):
        costs = {
            arm: summary["at_target"][key]
            for arm, summary in summaries.items()
            if summary["at_target"] and arm.slow == slow
        }
        ours, peer = _best(costs, True, our_steps), _best(costs, False, their_steps)
        if ours and peer:
            names = {"measure": measure, "pairing": pairing, "ours": ours.name, "peer": peer.name}
            estimate = any(summaries[arm]["extrapolated"] for arm in (ours, peer))
            found.append(names | {"ratio": costs[peer] / costs[ours], "extrapolated": estimate})
    return found


def _best(costs, ours, steps):
    side = [arm for arm in costs if arm.ours == ours]
    arms = [arm for arm in side if steps is ANY or (arm.steps == steps and not arm.tuned)]
    return min(arms, key=costs.get, default=None)


def markdown(summaries, job):
    heads = ["Arm", "Steps", f"Rounds to {job.target:.0%}", "Bytes up", "Bytes down", "Time"]
    heads += ["To round 1", "A later round", "Rounds run", "Processor", "Memory"]
    arms = _table(heads, [_row(arm, summary) for arm, summary in summaries.items()])
    rows = [
        [*(r[key] for key in ("measure", "pairing", "ours", "peer")), _marked(r, r["ratio"], 1)]
        for r in ratios(summaries, job)
    ]
    leads = _table(["Measure", "Pairing", "Our arm", "Best peer", "Peer / ours"], rows)
    return f"{arms}\n{leads}\nBytes are a device's mean. † Extrapolated from the rounds run.\n"


def _row(arm, summary):
    goal, each = summary["at_target"], summary["later_round"]
    if goal:
        costs = [_marked(summary, goal[key]) for key in ("rounds", "up", "down")]
        costs.append(_marked(summary, goal["seconds"], 1, " s"))
    else:
        costs = ["not reached", "", "", ""]
    return [
        *(arm.name, arm.steps, *costs),
        f"{summary['first_round']['seconds']:.1f} s",
        f"{each['seconds']:.2f} s" if each else "",
        summary["rounds_run"],
        f"{summary['processor_seconds']:.0f} s",
        f"{summary['memory'] / 1e9:.1f} GB",
    ]


def _marked(source, value, digits=0, unit=""):
    return f"{value:,.{digits}f}{unit}{' †' if source['extrapolated'] else ''}"


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
