"""The round protocol under seeded crashes, losses, duplicates and delays, with no socket or clock.

Each local round adds to coordinates that nothing else ever touches, and the server sums. So the
final model shows, for every piece of work, whether it counted once, twice or never.
"""

import os
import random
from collections import Counter
from contextlib import ExitStack
from itertools import count

import pytest
import torch
from torch import nn

from flare_client.rounds.device import Device
from flare_client.rounds.store import Store
from flare_client.training.learner import Learner, Trained
from flare_common import algorithms
from flare_common.algorithms.base import Algorithm, WeightedUpdate
from flare_common.algorithms.baselines import ErrorCorrection, Mean
from flare_common.model.weights import Weights
from flare_common.settings import Settings
from flare_common.task import Task
from flare_server.rounds.coordinator import Coordinator
from flare_server.storage import checkpoints
from flare_server.storage.checkpoints import Checkpoints
from flare_server.storage.journal import Journal
from flare_server.storage.metrics_file import MetricsFile
from flare_server.storage.opening import open_run
from flare_server.transport import Joined, Left, Received
from rigs.deployment import records

DEVICES, ROUNDS, SIZE, STEPS = 3, 8, 512, 160
CRASH_POINTS = [
    (Journal, "put_round"),
    (Journal, "put_record"),
    (Journal, "forget"),
    (MetricsFile, "append"),
    (Checkpoints, "save"),
    (Weights, "export"),
]


class Crash(BaseException):
    pass


class Sum(Mean):
    def aggregate(self, updates, server):
        whole = [WeightedUpdate(update.entries, scale=len(updates)) for update in updates]
        return super().aggregate(whole, server)


def zeros(site=None):
    return nn.ParameterList([torch.zeros(SIZE)])


class Marker(Learner):
    """A learner that marks two fresh coordinates a round, of which an update carries one."""

    def __init__(self, world, node):
        self.weights, self.world, self.node = Weights(zeros()), world, node

    def train(self, round, settings, guides):
        for _ in range(2):
            coordinate, value = len(self.world.made), self.world.random.randint(1, 99)
            self.world.made.append((self.node, value))
            self.world.unsaved[self.node].add(coordinate)
            self.weights.flat[coordinate] += value
        return Trained(1.0, 1, {})


class WatchedStore(Store):
    def __init__(self, world, node):
        super().__init__(world.folder / str(node))
        self.unsaved = world.unsaved[node]

    def save(self, run, ticket):
        super().save(run, ticket)
        self.unsaved.clear()


class World:
    def __init__(self, folder, seed, tally):
        self.folder, self.random, self.tally = folder, random.Random(seed), tally
        self.now, self.faulty = 0.0, True
        self.made, self.may_be_lost = [], set()
        self.unsaved = [set() for _ in range(DEVICES)]
        self.in_flight, self.linked = [], set()
        self.stack = ExitStack()
        self.devices = [self.new_device(node) for node in range(DEVICES)]

    def new_device(self, node):
        return Device(
            lambda brief, settings: Marker(self, node),
            WatchedStore(self, node),
            save_every=self.random.choice([0, 5, 60, 1e9]),
            clock=lambda: self.now,
            tickets=self.random,
        )

    def start_server(self, rounds=ROUNDS, min_devices=1):
        self.stack.close()
        settings = Settings(algorithm="sum", density=0, rounds=rounds, min_devices=min_devices)
        task = Task(zeros, list)
        try:
            self.run = self.stack.enter_context(
                open_run(self.folder / "run", task, settings, durable=False)
            )
            self.server = Coordinator(self.run, lambda: self.now, tickets=self.random)
        except Crash:
            return self.start_server(rounds, min_devices)
        self.linked.clear()

    def tell_server(self, *events):
        try:
            self.in_flight += [("down", *frame) for frame in self.server.step(events)]
        except Crash:
            self.tally["crash inside a step"] += 1
            self.start_server()

    def deliver(self, way, node, frame):
        if way == "up":
            self.tell_server(Received(node, frame))
        else:
            answer = self.devices[node].answer(frame)
            assert not answer.fatal
            self.in_flight.append(("up", node, answer.frame))

    def connect(self, node):
        self.linked.add(node)
        self.tell_server(Joined(node, str(node), str(node)))

    def stop_device(self, node, cleanly):
        if cleanly:
            self.devices[node].save()
        else:
            self.may_be_lost |= self.unsaved[node]
            if checkpoints.EVERY_ROUNDS < ROUNDS:  # The journal may no longer tell.
                self.may_be_lost |= self.work_of(node)
        self.devices[node] = self.new_device(node)
        self.linked.discard(node)

    def work_of(self, node):
        return {at for at, (maker, _) in enumerate(self.made) if maker == node}

    def misbehave(self):
        faults = {"none": 70, "wait": 6, "delay": 6, "duplicate": 5, "loss": 3, "hang up": 2}
        faults |= {"power cut": 3, "clean stop": 1, "server crash": 1.5}
        (fault,) = self.random.choices(list(faults), list(faults.values()))
        self.tally[fault] += 1
        node = self.random.randrange(DEVICES)
        some = self.random.randrange(len(self.in_flight)) if self.in_flight else None
        if fault in ("power cut", "clean stop"):
            self.stop_device(node, fault == "clean stop")
        elif fault == "server crash":
            self.start_server()
        elif fault == "hang up":
            self.linked.discard(node)
            self.tell_server(Left(node))
        elif node not in self.linked and self.random.random() < 0.7:
            self.connect(node)
        elif fault == "wait" or some is None:
            self.now += self.random.choice([0.1, 3, 15, 200])
            self.tell_server()
        elif fault == "duplicate":
            self.in_flight.append(self.in_flight[some])
        elif fault == "loss":
            self.linked.discard(self.in_flight.pop(some)[1])
        else:
            self.deliver(*self.in_flight.pop(some if fault == "delay" else 0))

    def heal(self):
        self.faulty = False
        self.start_server(ROUNDS + 1, DEVICES)
        for node in range(DEVICES):
            self.connect(node)
        for step in count():
            assert step < 2000, "the run does not finish"
            if self.in_flight:
                self.deliver(*self.in_flight.pop(0))
            elif self.server.done:
                break
            else:
                self.now += 5
                self.tell_server()
        self.stack.close()

    def check(self):
        model = self.run.model.replica.values
        total = model.clone()
        for device, record in zip(self.devices, map(self.run.devices.get, "012"), strict=True):
            assert device.run.replica.values.equal(model)
            residual, compressor = (
                device.run.residual,
                ErrorCorrection(self.run.layout, self.run.settings),
            )
            # The verdict that the device would hear in a next round.
            assert residual.hear(record.counted)
            residual.take_back(compressor)
            total += residual.values
        for coordinate, (_, value) in enumerate(self.made):
            allowed = (value, 0) if coordinate in self.may_be_lost else (value,)
            assert total[coordinate] in allowed, f"{value} was made at {coordinate}"
        assert [line["round"] for line in records(self.run.folder)] == [*range(1, ROUNDS + 2)]


@pytest.mark.parametrize("first_seed", range(0, 1000, 100))
def test_no_work_counts_twice_or_vanishes(first_seed, tmp_path, monkeypatch):
    tally = Counter()
    monkeypatch.setitem(algorithms.BUILT_IN, "sum", Algorithm(ErrorCorrection, Sum))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def crashing(method):
        def around(*arguments):
            crash = world.random.random() if world.faulty else 1
            if crash < 0.02:
                raise Crash
            method(*arguments)
            if crash < 0.04:
                raise Crash

        return around

    for owner, name in CRASH_POINTS:
        monkeypatch.setattr(owner, name, crashing(getattr(owner, name)))
    for seed in range(first_seed, first_seed + 100):
        monkeypatch.setattr(checkpoints, "EVERY_ROUNDS", 2 if seed % 3 == 0 else 1000)
        world = World(tmp_path / str(seed), seed, tally)
        try:
            world.start_server()
            for _ in range(STEPS):
                world.misbehave()
            world.heal()
            world.check()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(tally["crash inside a step"], tally["power cut"], tally["duplicate"]) > 10
