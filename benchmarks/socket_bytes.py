"""A device's socket bytes with TLS, counted by a relay, with heartbeats counted apart.

    .venv/bin/python -m benchmarks.socket_bytes --data DIR

One device of three trains mnist-cnn in rounds 3 s apart, from enrolment to exit. Another waits
for a run that never starts, and so sends only heartbeats. DIR holds MNIST. Time is not scaled.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from flare_common.protocol.link import TIMING
from flare_lab.relay import Relay
from rigs.deployment import Deployment, wait_until


@contextmanager
def relayed(data, *settings):
    with (
        tempfile.TemporaryDirectory() as folder,
        Deployment(Path(folder), "mnist-cnn") as fleet,
        Relay(fleet.server_port) as relay,
    ):
        fleet.server("--data", data, *settings)
        wait_until(fleet.listening)
        yield fleet, relay, fleet.device(0, 10, "--data", data, address=f"127.0.0.1:{relay.port}")


def training(data, rounds):
    settings = ["--every", "3s", "--rounds", rounds, "--min-devices", 3]
    settings += ["--set", "deadline=120s"]  # A missed round would flatter the figure.
    with relayed(data, *settings) as (fleet, relay, device):
        for index in (1, 2):  # One device alone would not fill the downlink's budget.
            fleet.device(index, 10, "--data", data)
        assert device.wait(300 + 6 * rounds) == 0
        assert all(row["devices"] == 3 for row in fleet.records()), "a device missed a round"
        return (
            f"{relay.total / rounds:.1f} B a round ({relay.up / rounds:.1f} up, "
            f"{relay.down / rounds:.1f} down), start-up included; {fleet.payload()}"
        )


def heartbeats(data, count=3):
    with relayed(data, "--min-devices", 2) as (_, relay, _):
        wait_until(lambda: relay.total)
        time.sleep(TIMING.heartbeat / 2)
        before = relay.total
        time.sleep(count * TIMING.heartbeat)
        assert relay.connections == 1
        return f"heartbeats: {(relay.total - before) / (count * TIMING.heartbeat):.2f} B/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=300)
    arguments = parser.parse_args()
    print(f"This takes about {max(15, arguments.rounds // 20 + 1)} minutes.", flush=True)
    with ThreadPoolExecutor() as pool:
        idle = pool.submit(heartbeats, arguments.data)
        print(training(arguments.data, arguments.rounds), flush=True)
        print(idle.result())


if __name__ == "__main__":
    main()
