"""Processor time that reviewing an update takes, in a round of 5,000.

.venv/bin/python -m benchmarks.suspects.speed
"""

import time

import numpy as np

from flare_common.model.entries import Entries
from flare_server.aggregation.influence import Contribution
from flare_server.aggregation.standing import Standing
from flare_server.aggregation.suspicion import Yardstick, review

DEVICES, WEIGHTS, ENTRIES, ROUNDS = 5000, 582_026, 71, 50


def main():
    draw = np.random.default_rng(0)

    def update():
        where = np.sort(draw.choice(WEIGHTS, ENTRIES, replace=False))
        entries = Entries(where, np.ones(ENTRIES, np.float32))
        return Contribution(1, b"", 600, *draw.uniform(1, 2, 3).tolist(), None, entries, 1.0)

    fleet, sent = [Standing() for _ in range(DEVICES)], [update() for _ in range(DEVICES)]
    for devices in (DEVICES, 10):
        began = time.process_time()
        for round in range(ROUNDS):
            review(fleet[:devices], sent[:devices], [], Yardstick(round, 2.3, 1.0, WEIGHTS, True))
        seconds = (time.process_time() - began) / ROUNDS
        print(f"{devices} devices: {1e3 * seconds:.2f} ms, {1e6 * seconds / devices:.1f} µs each")


if __name__ == "__main__":
    main()
