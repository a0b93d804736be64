"""A run finishes unaided over 600 ms round trips, 10% loss each way and a two-minute partition.

    sudo .venv/bin/python -m benchmarks.lossy_link --data DIR

DIR holds MNIST. Needs iproute2, nftables, vde-switch and vde-wirefilter, so pytest leaves it out.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from rigs.deployment import Deployment
from rigs.namespaces import SERVER_ADDRESS, long_haul, lose

DEVICES = 3
ROUND_TRIP_MS = 600
LOSS_PERCENT = 10
PARTITION_SECONDS = 120


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    started = time.monotonic()

    def say(text):
        print(f"{time.monotonic() - started:4.0f} s  {text}", flush=True)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server, device, path = stack.enter_context(long_haul(folder, ROUND_TRIP_MS, LOSS_PERCENT))
        fleet = stack.enter_context(Deployment(folder, "mnist-cnn", host=SERVER_ADDRESS))
        data = "--data", arguments.data
        fleet.server(
            "--rounds", arguments.rounds, "--min-devices", DEVICES, *data, namespace=server
        )
        for index in range(DEVICES):
            fleet.device(index, 10, *data, namespace=device)
        fleet.wait_for_round(arguments.rounds // 3, 900)
        lose(path, 100)
        say(f"partition after round {len(fleet.records())}")
        time.sleep(PARTITION_SECONDS)
        lose(path, LOSS_PERCENT)
        healed_at = len(fleet.records())
        say(f"healed after round {healed_at}")
        assert healed_at < arguments.rounds, "the partition stopped nothing"
        fleet.wait_for_round(healed_at + 1, 600)
        say("rounds go on")
        assert [process.wait(1200) for process in fleet.processes] == [0] * (DEVICES + 1)
        rows = fleet.records()
        assert [row["round"] for row in rows] == list(range(1, arguments.rounds + 1))
        assert any(row["devices"] == DEVICES for row in rows[healed_at + 1 :])
        updates = sum(row["devices"] for row in rows)
        say(f"finished: {updates} of {DEVICES * len(rows)} updates, {rows[-1]['metrics']}")


if __name__ == "__main__":
    main()
