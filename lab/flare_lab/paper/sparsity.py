"""The paper's claim that FLARE's error grows as 1/√δ in the sparsity δ, where EC's grows as 1/δ."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import numpy as np

from flare_lab.paper.results import Cases, colour, markdown, mean_points, panels


def growth_exponent(shares: list[float], norms: list[float]) -> float:
    """The least-squares x of `norm ∝ 1/δ^x`."""
    return -float(np.polyfit(np.log(shares), np.log(norms), 1)[0])


def compare_with_theory(cases: Cases, shares: Mapping[str, float], title: str, path: Path) -> str:
    """Plot the last round's residual norm and accuracy against each case's δ. Returns a table."""
    ends = defaultdict(list)
    for case, algorithms in cases.items():
        for algorithm, seeds in algorithms.items():
            if norms := [outcome.residual_norm for outcome in seeds if outcome.residual_norm]:
                ends[algorithm].append(
                    (shares[case], fmean(norms), mean_points(seeds)[-1].accuracy)
                )
    figure, (left, right) = panels(2, title)
    rows = []
    for algorithm, points in ends.items():
        deltas, norms, accuracies = map(list, zip(*points, strict=True))
        for panel, values in ((left, norms), (right, accuracies)):
            panel.semilogx(deltas, values, "o-", color=colour(algorithm, ends), label=algorithm)
        row = {"residual norm": algorithm}
        row |= {f"δ = {delta:.2g}": f"{norm:.3g}" for delta, norm, _ in points}
        if len(set(deltas)) > 1:
            row["x in 1/δ^x"] = f"{growth_exponent(deltas, norms):.2f}"
        rows.append(row)
    left.set(yscale="log", ylabel="residual norm")
    right.set(ylabel="test accuracy")
    if ends:
        widest, norm, _ = max(point for points in ends.values() for point in points)
        span = np.array([min(shares.values()), widest])
        for power, name, style in ((0.5, "1/√δ", "k--"), (1.0, "1/δ", "k:")):
            left.plot(span, norm * (widest / span) ** power, style, label=name)
        left.legend(fontsize="small")
    for panel in (left, right):
        panel.set_xlabel("δ: the share of weights that the paper's update sends")
    figure.savefig(path)
    return markdown(rows) if rows else ""
