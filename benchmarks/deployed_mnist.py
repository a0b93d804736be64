"""MNIST across real processes over TLS, with default settings, left alone or killed at random.

    .venv/bin/python -m benchmarks.deployed_mnist --data DIR [--kills 50] [--server-kills 10]

An undisturbed run comes first, with a relay that counts each device's socket bytes.
"""

import argparse
import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from safetensors.torch import load_file

from flare_lab.relay import Relay
from rigs.deployment import Deployment, wait_until


def run(folder, arguments, kills, victims):
    """Returns the records, the model, and the most socket bytes that a device moved."""
    count, rounds, draw = arguments.devices, arguments.rounds, random.Random(arguments.seed)
    with Deployment(folder, "mnist-cnn") as fleet, ExitStack() as stack:
        port = int(fleet.address.rpartition(":")[2])
        counters = [stack.enter_context(Relay(port)) for _ in range(count)]

        def start(who):
            if who == "server":
                waits = ["--min-devices", count]
                return fleet.server("--rounds", rounds, "--data", arguments.data, *waits)
            own = ["--data", arguments.data, "--export", folder / f"{who}.safetensors"]
            # Short, so that kills also land in saves and between them.
            own += ["--save-every", "3s"] if kills else []
            return fleet.device(who, count, *own, address=f"127.0.0.1:{counters[who].port}")

        processes = {who: start(who) for who in ("server", *range(count))}
        for moment in sorted(draw.uniform(1, 0.9 * rounds) for _ in range(kills)):
            wait_until(lambda moment=moment: len(fleet.records()) >= moment, 900)
            time.sleep(draw.uniform(0, 0.2))
            who = draw.choice(victims)
            assert processes[who].poll() is None, f"{who} ended by itself"
            processes[who].kill()
            processes[who].wait()
            processes[who] = start(who)
        assert [process.wait(1800) for process in processes.values()] == [0] * (count + 1)
        model = load_file(fleet.run / "model.safetensors")
        assert all(same(model, load_file(folder / f"{i}.safetensors")) for i in range(count))
        assert [line["round"] for line in fleet.records()] == [*range(1, rounds + 1)]
        return fleet.records(), model, max(counter.total for counter in counters)


def same(first, second):
    return all(tensor.equal(second[name]) for name, tensor in first.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--devices", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--kills", type=int, default=0, help="of the server and the devices")
    parser.add_argument("--server-kills", type=int, default=0, help="in a run of their own")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    trials = {
        "undisturbed": (0, []),
        "any process": (arguments.kills, ["server", *range(arguments.devices)]),
        "server only": (arguments.server_kills, ["server"]),
    }
    calm = None
    for name, (kills, victims) in trials.items():
        if calm and not kills:
            continue
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            records, model, moved = run(Path(folder), arguments, kills, victims)
        calm = calm or model
        print(
            f"{name}, {kills} kills: accuracy {records[-1]['metrics']['accuracy']:.2%}, "
            f"{sum(line['devices'] for line in records)} updates, "
            f"{moved / arguments.rounds:.0f} socket bytes a round on the busiest device, "
            f"{'the undisturbed' if same(calm, model) else 'another'} model on every device, "
            f"{time.monotonic() - began:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
