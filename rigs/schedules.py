"""The server and its devices under seeded faults, with no socket or clock.

Each local round adds to coordinates that nothing else ever touches, and the server sums. So the
final model shows, for every piece of work, whether it counted once, twice or never. Device i holds
2^i examples, so a figure's count of examples shows who is in it.
"""

import logging
import math
import os
import random
import shutil
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import nn

from flare_client.rounds.device import Device
from flare_client.rounds.store import Store
from flare_client.training.learner import Learner, Trained
from flare_common import algorithms
from flare_common.algorithms.base import Algorithm, WeightedUpdate
from flare_common.algorithms.baselines import ErrorCorrection, Mean
from flare_common.errors import FlareError
from flare_common.learning.evaluation import evaluate
from flare_common.model.weights import Weights
from flare_common.settings import Settings
from flare_common.task import Task
from flare_server.exporting.export import export
from flare_server.rounds.attendance import FEWEST_ROUNDS
from flare_server.rounds.coordinator import Coordinator
from flare_server.storage import checkpoints
from flare_server.storage.checkpoints import Checkpoints
from flare_server.storage.journal import Journal
from flare_server.storage.kept_models import KeptModels
from flare_server.storage.metrics_file import MetricsFile
from flare_server.storage.opening import open_run
from flare_server.storage.run import Run
from flare_server.transport import Joined, Left, Received

DEVICES, ROUNDS, SIZE, STEPS = 3, 8, 512, 170
CRASH_POINTS = [
    (Journal, "put_round"),
    (Journal, "put_record"),
    (Journal, "forget"),
    (MetricsFile, "append"),
    (Checkpoints, "save"),
    (Run, "keep_model"),
]
USUAL = {"none": 80, "wait": 6, "delay": 6, "duplicate": 5, "loss": 3, "hang up": 2}
USUAL |= {"power cut": 3, "clean stop": 1, "server crash": 1.5}
OCCASIONAL = {"slow device": 2, "mass absence": 1, "bad data": 2, "backup": 3, "damage": 1.5}
"""A schedule has each with even odds, since some excuse losses that the others must not cause."""


class Crash(BaseException):
    pass


class Sum(Mean):
    def aggregate(self, updates, server):
        whole = [WeightedUpdate(update.entries, scale=len(updates)) for update in updates]
        return super().aggregate(whole, server)


def zeros(site=None):
    return nn.ParameterList([torch.zeros(SIZE)])


def score(weights):
    return float(weights.double() @ torch.arange(1.0, SIZE + 1).double())


def metrics(model, batch):
    return {"score": score(model[0]), "size": float(batch[0])}


TASK = Task(zeros, list, lambda site: [0], list, collate=list, metrics=metrics)


class Marker(Learner):
    """A learner that marks two fresh coordinates a round, of which an update carries one."""

    def __init__(self, world, node):
        self.weights, self.world, self.node = Weights(zeros()), world, node

    def train(self, round, settings, guides):
        if self.node == self.world.bad_node and self.world.now < self.world.bad_until:
            self.weights.flat[0] = math.nan
            return Trained(1.0, 1, {})
        for _ in range(2):
            coordinate, value = len(self.world.made), self.world.random.randint(1, 99)
            self.world.made.append((self.node, value))
            self.world.unsaved[self.node].add(coordinate)
            self.weights.flat[coordinate] += value
        return Trained(1.0, 1, {})

    def validate(self, round, settings):
        return evaluate(TASK, self.weights, [2**self.node] * 2**self.node, settings.batch_size)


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
        self.faults = USUAL | {k: v for k, v in OCCASIONAL.items() if self.random.random() < 0.5}
        self.now, self.faulty = 0.0, True
        self.made, self.may_be_lost = [], set()
        self.unsaved = [set() for _ in range(DEVICES)]
        self.in_flight, self.linked = [], set()
        self.slow_until, self.away_until = [0] * DEVICES, [0] * DEVICES
        self.bad_node, self.bad_until = self.random.randrange(DEVICES), 0
        self.restored = self.damaged_checkpoint = False
        self.lines_damaged = 0
        self.stack = ExitStack()
        self.devices = [self.new_device(node) for node in range(DEVICES)]

    def new_device(self, node):
        return Device(
            lambda brief, settings: Marker(self, node),
            WatchedStore(self, node),
            save_every=self.random.choice([0, 5, 60, 1e9]),
            objection=lambda round: "it is away" if self.now < self.away_until[node] else "",
            clock=lambda: self.now,
            tickets=self.random,
        )

    def start_server(self, rounds=ROUNDS, min_devices=1):
        self.stack.close()
        limits = {"rounds": rounds, "min_devices": min_devices, "absence": "1h"}
        settings = Settings(algorithm="sum", density=0, eval_every=3, **limits)
        try:
            opened = open_run(self.folder / "run", TASK, settings, durable=False)
            self.run = self.stack.enter_context(opened)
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
        except FlareError as error:
            # Rightly so only if the device with bad data is all the fleet that the run has known.
            counted = {int(name) for name, device in self.run.devices.items() if device.updates}
            assert "diverged" in str(error) and counted == {self.bad_node}, error
            self.check_models()
            self.start_server()
        self.tally["paused"] += self.run.journal.facts.paused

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

    def back_up_or_restore(self):
        run, backup, killed = (self.folder / name for name in ("run", "backup", "killed"))
        if not backup.exists():
            self.stack.close()
            shutil.copytree(run, backup)
        else:
            self.tally["restore"] += 1
            shutil.copytree(run, killed)  # As a kill leaves it, with the write-ahead log.
            self.stack.close()
            shutil.rmtree(run)
            shutil.copytree(backup, killed.rename(run), dirs_exist_ok=True)
            shutil.rmtree(backup)
            self.restored = True
            self.may_be_lost |= set(range(len(self.made)))
        self.start_server()

    def damage(self, node):
        """Flip a bit in some file. Of the checkpoints, which stand in for each other, in one."""
        kinds = [f"{node}/run.safetensors", "run/models/*.safetensors", "run/metrics.jsonl"]
        kinds += ["run/state/snapshot-*.safetensors"] * (not self.damaged_checkpoint)
        kind = self.random.choice(kinds)
        if not (paths := sorted(path for path in self.folder.glob(kind) if path.stat().st_size)):
            return
        path = self.random.choice(paths)
        data = bytearray(path.read_bytes())
        if path.name == "metrics.jsonl":  # It has no checksums, so only what breaks a line shows.
            data[0] = ord("?")
            self.lines_damaged += 1
        else:
            data[self.random.randrange(len(data))] ^= 1 << self.random.randrange(8)
        path.write_bytes(data)
        self.damaged_checkpoint |= "snapshot" in kind
        if kind == kinds[0]:
            self.may_be_lost |= self.work_of(node)
            self.stop_device(node, cleanly=False)
        elif self.random.random() < 0.5:
            self.start_server()

    def misbehave(self):
        (fault,) = self.random.choices(list(self.faults), list(self.faults.values()))
        self.tally[fault] += 1
        node, later = self.random.randrange(DEVICES), self.now + self.random.choice([5, 30, 300])
        moving = [at for at, f in enumerate(self.in_flight) if self.now >= self.slow_until[f[1]]]
        if fault in ("power cut", "clean stop"):
            self.stop_device(node, fault == "clean stop")
        elif fault == "server crash":
            self.start_server()
        elif fault == "hang up":
            self.linked.discard(node)
            self.tell_server(Left(node))
        elif fault == "slow device":
            self.slow_until[node] = later
        elif fault == "mass absence":
            self.away_until = [0 if other == node else later for other in range(DEVICES)]
        elif fault == "bad data":
            self.bad_until = later
        elif fault == "backup":
            self.back_up_or_restore()
        elif fault == "damage":
            self.damage(node)
        elif node not in self.linked and self.random.random() < 0.7:
            self.connect(node)
        elif fault == "wait" or not moving:
            self.now += self.random.choice([0.1, 3, 15, 200])
            self.tell_server()
        elif fault == "duplicate":
            self.in_flight.append(self.in_flight[self.random.choice(moving)])
        elif fault == "loss":
            self.linked.discard(self.in_flight.pop(self.random.choice(moving))[1])
        else:
            at = self.random.choice(moving) if fault == "delay" else moving[0]
            self.deliver(*self.in_flight.pop(at))

    def begin(self):
        if "mass absence" in self.faults:  # Only a fleet with a usual attendance can collapse.
            self.run_calmly(ROUNDS, lambda: self.run.round >= FEWEST_ROUNDS)
            self.faulty = True
        self.start_server()

    def heal(self):
        self.run_calmly(ROUNDS + 1, lambda: self.server.done and not self.in_flight)
        self.stack.close()

    def run_calmly(self, rounds, reached):
        self.faulty, self.bad_until, self.away_until = False, 0, [0] * DEVICES
        self.start_server(rounds, DEVICES)
        for node in range(DEVICES):
            self.connect(node)
        for step in count():
            assert step < 2000, "the run does not finish"
            if reached():
                break
            if self.in_flight:
                self.deliver(*self.in_flight.pop(0))
            else:
                self.now += 5
                self.tell_server()

    def check_work(self):
        model = self.run.model.replica.values
        total, compressor = model.clone(), ErrorCorrection(self.run.layout, self.run.settings)
        for device, record in zip(self.devices, map(self.run.devices.get, "012"), strict=True):
            assert device.run.replica.values.equal(model)
            residual = device.run.residual
            # The verdict that the device would hear in a next round.
            assert residual.hear(record.counted)
            residual.take_back(compressor)
            total += residual.values
        for coordinate, (_, value) in enumerate(self.made):
            # A device that has yet to hear of a restore drops what it learns until it does.
            excused = coordinate in self.may_be_lost or self.restored
            assert total[coordinate] in ((value, 0) if excused else (value,)), coordinate

    def check_figures(self):
        lines = MetricsFile(self.run.folder).records()
        first = 1 + (self.lines_damaged and lines[0]["round"] == 2)
        assert [line["round"] for line in lines] == [*range(first, ROUNDS + 2)]
        published = load_file(self.run.folder / "model.safetensors")["0"]
        assert published.equal(self.run.model.replica.values)
        assert lines[-1]["metrics"]["score"] == score(published)
        for line in (line for line in lines if "metrics" in line):
            found, coverage = line["metrics"], line["coverage"]
            sizes = [2**node for node in range(DEVICES) if coverage["examples"] >> node & 1]
            assert coverage["devices"] == len(sizes) and coverage["examples"] == sum(sizes)
            self.tally["partial figure"] += coverage["devices"] < coverage["of"]
            if sizes:
                assert found["validation_score"] == found["score"]
                assert found["validation_size"] == sum(n * n for n in sizes) / sum(sizes)

    def check_models(self):
        """Each export scores what its line says, and that line lacks nobody in silence."""
        kept, exported = KeptModels(self.run.folder), self.folder / "export"
        lines = {line["round"]: line for line in MetricsFile(self.run.folder).records()}
        for round in kept.rounds():
            try:
                export(self.run.folder, exported, str(round))
            except FlareError:
                assert "damage" in self.faults
                self.tally["export refused"] += 1
                continue
            model = load_file(exported)["0"]
            if line := round > 1 and lines[round].get("metrics") and lines[round]:
                assert line["metrics"]["score"] == score(model)
                trained = {self.made[at][0] for at in model.nonzero().ravel().tolist()}
                scored = {n for n in range(DEVICES) if line["coverage"]["examples"] >> n & 1}
                assert line["coverage"]["of"] == len(trained | scored)


@contextmanager
def schedules(folder, tally, kind=World):
    """Yields a function that runs and checks the schedule of a seed. `tally` counts the faults."""
    world = None

    def crashing(method):
        def around(*arguments):
            crash = world.random.random() if world.faulty else 1
            if crash < 0.02:
                raise Crash
            method(*arguments)
            if crash < 0.04:
                raise Crash

        return around

    def run(seed):
        nonlocal world
        checkpoints.EVERY_ROUNDS = 2 if seed % 3 == 0 else 1000
        world = kind(folder / str(seed), seed, tally)
        try:
            with world.stack:
                world.begin()
                for _ in range(STEPS):
                    world.misbehave()
                world.heal()
            world.check_work()
            world.check_figures()
            world.check_models()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        shutil.rmtree(world.folder)

    with ExitStack() as stack:
        stack.enter_context(patch.dict(algorithms.BUILT_IN, sum=Algorithm(ErrorCorrection, Sum)))
        stack.enter_context(patch.object(os, "fsync", lambda descriptor: None))
        stack.enter_context(patch.object(checkpoints, "EVERY_ROUNDS"))
        for owner, name in CRASH_POINTS:
            stack.enter_context(patch.object(owner, name, crashing(getattr(owner, name))))
        logging.disable(logging.ERROR)
        stack.callback(logging.disable, logging.NOTSET)
        yield run
