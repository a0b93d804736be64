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

from flare_common.link import TIMING
from flare_lab.relay import Relay
from tests.system.deployment import free_port
from tests.system.link_run import LinkRun, is_listening


@contextmanager
def relayed(data, *settings):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Relay(port) as relay:
        run = LinkRun(folder, data)
        with run.running(run.server(f"127.0.0.1:{port}", *settings), "server"):
            run.wait(lambda: is_listening(port), 120)
            with run.running(run.device(f"127.0.0.1:{relay.port}"), "device") as device:
                yield run, relay, device


def training(data, rounds):
    settings = ["--every", "3s", "--rounds", rounds, "--min-devices", 3]
    settings += ["--set", "deadline=120s"]  # A missed round would flatter the figure.
    with relayed(data, *settings) as (run, relay, device), run.company(f"127.0.0.1:{relay.target}"):
        run.wait(lambda: device.poll() is not None, 300 + 6 * rounds)
        assert device.returncode == 0, run.log("device")
        assert all(row["devices"] == 3 for row in run.rounds()), "a device missed a round"
        return (
            f"{relay.total / rounds:.1f} B a round ({relay.up / rounds:.1f} up, "
            f"{relay.down / rounds:.1f} down), start-up included; {run.payload()}"
        )


def heartbeats(data, count=3):
    with relayed(data, "--min-devices", 2) as (run, relay, _):
        run.wait(lambda: relay.total, 120)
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
