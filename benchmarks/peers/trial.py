"""One arm, run and watched from outside: the same clock and the same relays for every system."""

import shutil
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.peers.arms import RATE, ROUND_TRIP
from benchmarks.peers.jobs import JOBS
from benchmarks.peers.processes import TrialError
from benchmarks.peers.systems import SYSTEMS
from flare_lab.relay import Relay
from rigs.deployment import free_port, is_listening, records

USAGE_EVERY = 2
SAY_EVERY = 20


@dataclass(frozen=True)
class Plan:
    """What all arms share."""

    job: str
    data: Path
    devices: int
    eval_steps: int
    rounds: int | None


class Trial(ExitStack):
    def __init__(self, arm, plan, folder, limit):
        super().__init__()
        self.arm, self.folder = arm, folder
        self._plan, self._limit = plan, limit
        self._rounds, self._relays, self._reached = [], [], False
        self._memory = self._processor = self._sampled_at = self._said_at = 0

    @property
    def moved(self):
        """The bytes of the device that has moved the fewest."""
        return min(relay.total for relay in self._relays)

    @property
    def result(self):
        usage = {"memory": self._memory, "processor": self._processor}
        return {"rounds": self._rounds, "reached": self._reached} | usage

    def start(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        link = {"rate": RATE, "round_trip": ROUND_TRIP} if self.arm.slow else {}
        port = free_port()
        self._relays = [self.enter_context(Relay(port, **link)) for _ in range(self._plan.devices)]
        ports = [relay.port for relay in self._relays]
        system = SYSTEMS[self.arm.system](self.folder, self.arm, self._plan, port, ports)
        self._system = self.enter_context(system)
        system.prepare()
        self._began = time.monotonic()
        system.start_server()
        while not is_listening(port):
            self._check()
            time.sleep(0.02)
        system.start_devices()
        self._traffic = self._count()

    def advance(self):
        """Note the rounds that closed since the last call, and return whether the arm is done."""
        # The counts from before a round was seen to close hold none of the next round's download.
        traffic, self._traffic = self._traffic, self._count()
        lines = records(self._system.run_folder)
        for line in lines[len(self._rounds) :]:
            closed = {"round": line["round"], "seconds": self._seconds(), "accuracy": None}
            self._rounds.append(closed | traffic)
        for row, line in zip(self._rounds, lines, strict=False):
            # flare-fl goes on while it evaluates, so a line may get its score later.
            row["accuracy"] = line.get("metrics", {}).get("accuracy")
            self._reached = (row["accuracy"] or 0) >= JOBS[self._plan.job].target
            if self._reached or row["round"] in (self._plan.rounds, self.arm.rounds):
                del self._rounds[row["round"] :]
                row["seconds"] = self._seconds()
                self._sample()
                self._say()
                return True
        # A peer's rounds wait for its evaluation. Ours would go on, and starve it of the cores.
        due = self._rounds[self._system.eval_every - 1 :: self._system.eval_every]
        self._system.hold_devices(any(row["accuracy"] is None for row in due))
        if self._seconds() > self._sampled_at + USAGE_EVERY:
            self._sample()
            self._check()
        if self._seconds() > self._said_at + SAY_EVERY:
            self._say()
        return False

    def _seconds(self):
        return time.monotonic() - self._began

    def _count(self):
        return {
            "up": fmean(relay.up for relay in self._relays),
            "down": fmean(relay.down for relay in self._relays),
        }

    def _check(self):
        self._system.check()
        if self._seconds() > self._limit:
            raise TrialError(f"it took over {self._limit} s")

    def _sample(self):
        self._sampled_at = self._seconds()
        memory, processor = self._system.usage()
        self._memory, self._processor = max(self._memory, memory), max(self._processor, processor)

    def _say(self):
        self._said_at = self._seconds()
        scores = [f", {row['accuracy']:.2%}" for row in self._rounds if row["accuracy"]] or [""]
        print(
            f"{self.arm.name}: {self._seconds():.0f} s, {len(self._rounds)} rounds{scores[-1]}, "
            f"{sum(self._traffic.values()):,.0f} B a device",
            flush=True,
        )
