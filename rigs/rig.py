"""A server and devices joined by a queue, on a clock that the test owns."""

import heapq
from contextlib import ExitStack
from functools import partial
from itertools import count

from flare_client.rounds.device import Device
from flare_client.rounds.store import Store
from flare_client.training.task_learner import open_task_learner
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_common.site import Site
from flare_common.task import load_task
from flare_server.rounds.coordinator import Coordinator
from flare_server.storage.opening import open_run
from flare_server.transport import Joined, Left, Received, Revoked
from rigs.deployment import TINY_TASK, records


class Rig:
    def __init__(self, folder, devices=3, task=None):
        self.folder, self.count = folder, devices
        self.task = task or load_task(str(TINY_TASK))
        self.now = 0.0
        self.seconds = dict.fromkeys(range(devices), 0.1)
        """How long each device takes to answer."""
        self.tamper = lambda node, reply: reply
        self.requests = []
        self.devices = {}
        self._stack, self._order = ExitStack(), count()
        self._replies = []
        for node in range(devices):
            self.boot(node)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def boot(self, node, task=None, **options):
        """Start the device anew, as after a power cut."""
        state = self.folder / f"device-{node}"
        site = Site(state=state / "task", index=node, count=self.count)
        learner = partial(open_task_learner, task or self.task, site, None)
        self.devices[node] = Device(learner, Store(state), clock=lambda: self.now, **options)
        return self.devices[node]

    def serve(self, name="run", nodes=None, **settings):
        """Start the server anew, as after a crash, and connect `nodes` or all."""
        self._stack.close()
        self._replies.clear()
        settings = Settings(**{"min_devices": self.count} | settings)
        opened = open_run(self.folder / name, self.task, settings, durable=False)
        self.run = self._stack.enter_context(opened)
        self.server = Coordinator(self.run, lambda: self.now)
        for node in self.devices if nodes is None else nodes:
            self.connect(node)
        return self

    def connect(self, node):
        self._tell(Joined(node, str(node), f"device-{node}"))

    def disconnect(self, node):
        self._tell(Left(node))

    def revoke(self, node):
        self._tell(Left(node), Revoked(node, str(node)))

    def until(self, goal=None):
        """Go on until a round has closed, a condition holds, or the run is over."""
        reached = goal if callable(goal) else lambda: goal and self.run.round >= goal
        for _ in range(50_000):
            if self.server.done or reached():
                return self
            if self._replies and self._replies[0][0] <= self.server.wake_at:
                due, _, node, frame = heapq.heappop(self._replies)
                self.now = max(self.now, due)
                self._tell(Received(node, frame))
            else:
                assert self.server.wake_at < 1e9, "the server waits for ever"
                self.now = max(self.now, self.server.wake_at)
                self._tell()
        raise AssertionError("the run does not get there")

    def stop(self):
        self.server.stop()
        return self.until()

    def record_of(self, node):
        return self.run.devices[str(node)]

    def records(self):
        return records(self.run.folder)

    def holds_the_model(self, node):
        return self.devices[node].run.replica.values.equal(self.run.model.replica.values)

    def blocks_sent(self, node):
        return [b.number for to, request in self.requests if to == node for b in request.blocks]

    def _tell(self, *events):
        for node, frame in self.server.step(events):
            self.requests.append((node, wire.Request.FromString(frame)))
            reply = self.tamper(node, wire.Reply.FromString(self.devices[node].answer(frame).frame))
            frame = reply if isinstance(reply, bytes) else reply.SerializeToString()
            due = self.now + self.seconds[node]
            heapq.heappush(self._replies, (due, next(self._order), node, frame))
