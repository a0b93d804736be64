"""The reported ε against dp-accounting's, and against an audit of a device's frames.

python -m benchmarks.privacy.guarantee [--schedules 8]
"""

import argparse
import logging
import tempfile
from pathlib import Path

import dp_accounting

from rigs.privacy import audit, epsilon_by, noise_scaled, troubled_run

PLANTED, GUESSES = 2000, 200


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=8)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        for seed in range(given.schedules):
            spent = troubled_run(Path(name, str(seed)), seed)
            renyi = epsilon_by(dp_accounting.rdp.RdpAccountant(), spent.draws)
            exact = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-3)
            print(
                f"Schedule {seed}: ε {spent.reported} of {spent.limit}, which is "
                f"{spent.reported / renyi:.4f} times its Rényi bound and "
                f"{spent.reported / epsilon_by(exact, spent.draws):.4f} times its tight one.",
                flush=True,
            )
        for epsilon, factor in ((1, 1), (3, 1), (8, 1), (1, 0.2), (1, 0)):
            with noise_scaled(factor):
                folder, terms = Path(name, f"{epsilon}-{factor}"), {"rounds": 30, "steps": 2}
                claimed, bound, right = audit(folder, 0, PLANTED, GUESSES, epsilon=epsilon, **terms)
            print(
                f"Audit at ε {claimed} with {factor} times the noise: {right} of {GUESSES} "
                f"guesses are right, so ε is at least {bound:.2f}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
