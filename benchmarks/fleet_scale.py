"""One flare-server with thousands of enrolled TLS devices, on loopback.

    .venv/bin/python -m benchmarks.fleet_scale [--devices 5000] [--weights 600000 36000000]

The devices live in this process. Each is the product's own link, with its retries, and answers the
round protocol with well-formed updates of 128 B. They do not train and hold no replica, and their
indices are scattered at random, which gives the server the most distinct entries to aggregate.
"""

import argparse
import asyncio
import logging
import random
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from flare_client.link.dialer import Dialer
from flare_client.link.responder import Answer
from flare_client.options import Options
from flare_common.codec import encode_within
from flare_common.protocol.wire import round_pb2 as wire
from rigs.deployment import Deployment

UPLINK = 128
HANDSHAKES = 256
"""At once. With more, this one process falls so far behind that its devices time out."""
WARM_UP_ROUNDS = 2
PATIENCE = 600
TASK = """
import torch

def model(site):
    return torch.nn.Linear(1000, {weights} // 1000, bias=False)

def train_data(site):
    raise NotImplementedError("The server never reads training data.")
"""


class Puppet:
    """A device that claims to hold whatever it is sent."""

    def __init__(self, payloads, briefed=False):
        self._payloads = payloads
        self._briefed = briefed
        self._round = 0

    async def answer(self, frame):
        return Answer(self.reply(frame))

    def reply(self, frame):
        request = wire.Request.FromString(frame)
        reply = wire.Reply(ticket=request.ticket)
        job = request.WhichOneof("job")
        self._round = max(self._round, request.round)
        if job == "greeting" and not self._briefed:
            reply.unbriefed.SetInParent()
        elif job in ("greeting", "brief"):
            self._briefed = True
            reply.status.CopyFrom(wire.Status(ticket=1, round=self._round, whole=True))
        elif job == "train":
            payload = random.choice(self._payloads)
            update = wire.Update(payload=payload, examples=600, loss=1, residual_norm=1)
            if request.train.HasField("privacy"):
                update.draws[1] = request.train.privacy.drawn + 1
            reply.update.CopyFrom(update)
        else:
            reply.done.SetInParent()
        return reply.SerializeToString()


def updates(weights, count, uplink=UPLINK):
    rng = np.random.default_rng(0)
    for _ in range(count):
        indices = rng.choice(weights, uplink, replace=False)
        values = rng.normal(0, 0.01, uplink).astype(np.float32)
        yield encode_within(indices, values[np.argsort(-abs(values))], weights, uplink)[0]


async def device(fleet, number, payloads, handshakes):
    class TakingTurns(Dialer):
        async def _enter(self, stream, address):
            async with handshakes:
                await super()._enter(stream, address)

    options = Options(server=fleet.address, invite=fleet.invite, stay=True)
    state = fleet.folder / "devices" / str(number)
    await TakingTurns(Puppet(payloads).answer, options, state, f"device-{number}").run()


async def measure(fleet, devices, weights, rounds):
    fleet.task.write_text(TASK.format(weights=weights))
    settings = ["--min-devices", devices, "--uplink", "128B", "--downlink", "256B"]
    settings += ["--set", "deadline=120s", "--set", "eval_every=1000000"]
    puppets, turns = [], asyncio.Semaphore(HANDSHAKES)

    async def until(condition):
        async with asyncio.timeout(PATIENCE):
            while not condition():
                assert server.poll() is None, "the server has ended"
                await asyncio.sleep(0.05)
        for failed in filter(asyncio.Task.done, puppets):
            failed.result()

    server = fleet.server(*settings)
    process = psutil.Process(server.pid)
    payloads = list(updates(weights, 2 * devices))
    await until(fleet.listening)
    idle = peak = process.memory_info().rss
    puppets += [asyncio.create_task(device(fleet, n, payloads, turns)) for n in range(devices)]
    marks = []
    for number in range(WARM_UP_ROUNDS, WARM_UP_ROUNDS + rounds + 1):
        await until(lambda number=number: len(fleet.records()) >= number)
        marks.append((len(fleet.records()), sum(process.cpu_times()[:2])))
        peak = max(peak, process.memory_info().rss)
    rows = fleet.records()[WARM_UP_ROUNDS:]
    assert all(row["devices"] == devices for row in rows), rows
    costs = [(b - a) / (n - m) for (m, a), (n, b) in pairwise(marks) if n > m]
    mean = (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
    print(
        f"{weights:,} weights, {devices:,} devices, {rows[-1]['up_bytes'] / devices:.0f} B up and "
        f"{rows[-1]['down_bytes'] / devices:.0f} B down: {mean:.2f} s of processor time a round "
        f"(median {statistics.median(costs):.2f}), {(peak - idle) / 1e6:.0f} MB beyond idle",
        flush=True,
    )

    server.kill()
    server.wait()
    killed, before = time.monotonic(), len(fleet.records())
    server = fleet.server(*settings)
    await until(fleet.listening)
    listening = time.monotonic() - killed
    # The journal may hold one round that the killed server had not yet reported.
    await until(lambda: any(row["devices"] == devices for row in fleet.records()[before + 1 :]))
    print(
        f"  after kill -9: listening in {listening:.0f} s, and all back and through a round in "
        f"{time.monotonic() - killed:.0f} s",
        flush=True,
    )
    return mean


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=5000)
    parser.add_argument("--weights", type=int, nargs="+", default=[600_000, 36_000_000])
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(files, 65_536), files))
    costs = []
    for weights in arguments.weights:
        with (
            tempfile.TemporaryDirectory() as folder,
            Deployment(Path(folder), Path(folder, "task.py")) as fleet,
        ):
            job = measure(fleet, arguments.devices, weights, arguments.rounds)
            costs.append(asyncio.run(job))
    print(f"The last model's round costs {costs[-1] / costs[0]:.2f} times the first's.")


if __name__ == "__main__":
    main()
