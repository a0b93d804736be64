"""The seeded schedules again, with two gateways and a broker between the server and its devices.

The directory, both ends of each trunk and the caches are the product's. The broker and the
devices' streams are queues.
"""

from collections import defaultdict, deque
from itertools import count

from flare_common.protocol.link import TIMING
from flare_server.fleet.register import Claim
from flare_server.gateway.broker.gateway_end import GatewayEnd
from flare_server.gateway.broker.run_end import RUN, RunEnd
from flare_server.gateway.directory import Directory
from flare_server.transport import Joined, Received
from rigs.schedules import DEVICES, ROUNDS, World

FAULTS = {"gateway kill": 1, "broker kill": 1, "server kill": 0.7, "lost message": 5}
FAULTS |= {"repeated message": 3, "move": 3, "hang up": 1, "power cut": 1, "long silence": 0.5}
CALM = 150
"""The weight of a step with no fault."""


class Streams:
    """A gateway's seats, each with a device and the requests that are on their way to it."""

    def __init__(self, world):
        self.world, self.seats, self.reports = world, {}, None
        self.unwanted, self._numbers = defaultdict(int), count(1)
        self.end = GatewayEnd("gateway", TIMING, world.now)
        self.end.serve(self, world.now)

    def connect(self, node):
        self.seats[seat := next(self._numbers)] = node, self.world.devices[node], deque()
        self.world.streams[node] = self, seat
        self._claim(seat)

    def answer(self, seat):
        _, device, requests = self.seats[seat]
        if requests:
            frame = device.answer(requests.popleft()).frame
            if self.unwanted[seat]:
                self.unwanted[seat] -= 1
            else:
                self.reports.received([(seat, frame)])

    def report_to(self, reports):
        self.reports = reports
        for seat, (*_, requests) in self.seats.items():
            self.unwanted[seat] = len(requests)
            self._claim(seat)

    def drop(self, seat, refusal=None):
        assert not (refusal and (self, seat) in self.world.streams.values()), "it is no clone"
        if self.seats.pop(seat, None) and self.reports:
            self.reports.left(seat)

    def probe(self, seat):
        if (self, seat) in self.world.streams.values() and seat in self.seats:
            self.reports.alive(seat)
        else:
            self.drop(seat)

    def send(self, frames):
        for seat, frame in frames:
            if seat in self.seats:
                self.seats[seat][2].append(frame)

    def admit(self, seat, left_out):
        assert not left_out

    def limit_frames(self, size):
        pass

    def _claim(self, seat):
        node, device, _ = self.seats[seat]
        if self.reports:
            claim = Claim(node.to_bytes(7) + bytes(25), str(node), b"")
            self.reports.claim(seat, claim, self.world.processes[device.store])


class BrokeredWorld(World):
    def __init__(self, folder, seed, tally):
        self.processes, self.streams = defaultdict(count(1).__next__), {}
        super().__init__(folder, seed, tally)
        self.faults = FAULTS | {"none": CALM}
        self.queues, self.broker_back_at = defaultdict(deque), 0
        self.gateways = [Streams(self) for _ in range(2)]
        self.committed = 0

    def start_server(self, *limits):
        super().start_server(*limits)
        assert self.run.round >= self.committed, "a round was lost"
        self.directory, self.events, self.nodes = Directory(), [], {}
        self.directory.attach(self.events.append)
        self.run_end = RunEnd(self.directory, TIMING)
        self.queues.pop(RUN, None)
        self.in_flight.clear()

    def misbehave(self):
        for _ in range(2):
            (fault,) = self.random.choices(list(self.faults), list(self.faults.values()))
            self.tally[fault] += 1
            self.inflict(fault, self.random.randrange(DEVICES))
            self.go_on()

    def inflict(self, fault, node):
        queue = self.random.choice([*self.queues.values(), deque()])
        if fault == "gateway kill":
            self.gateways.pop(self.random.randrange(2)).seats.clear()
            self.gateways.append(Streams(self))
        elif fault == "broker kill":
            self.queues.clear()
            self.broker_back_at = self.now + self.random.choice([0, 2, 40])
        elif fault == "server kill":
            self.start_server()
        elif fault == "lost message" and queue:
            del queue[self.random.randrange(len(queue))]
        elif fault == "repeated message" and queue:
            queue.append(self.random.choice(queue))
        elif fault == "hang up" and node in self.streams:
            gateway, seat = self.streams.pop(node)
            gateway.drop(seat)
        elif fault in ("move", "power cut"):  # Its gateway does not notice.
            self.streams.pop(node, None)
            if fault == "power cut":
                self.stop_device(node, cleanly=False)
        elif fault == "long silence":
            self.now += 35

    def go_on(self):
        """Each part takes a step, or lags."""

        def some(parts):
            return [part for part in parts if self.random.random() < 0.7]

        self.now += self.random.choice([0.02, 0.1, 1])
        for node in some(range(DEVICES)):
            gateway, seat = self.streams.get(node, (None, None))
            if gateway and seat in gateway.seats:
                gateway.answer(seat)
            else:
                self.random.choice(self.gateways).connect(node)
        ends = {str(gateway.end.number): gateway.end for gateway in self.gateways}
        for subject, end in some((ends | {RUN: self.run_end}).items()):
            while self.queues[subject]:
                end.take(self.queues[subject].popleft(), self.now)
            for to, envelope in end.due(self.now):
                if self.now >= self.broker_back_at and to in (RUN, *ends):
                    self.queues[to].append(envelope)
        if some([self.directory]):
            while self.directory.unchecked:
                self.directory.checked(self.directory.unchecked.pop(0), [])
        if some([self.server]):
            events, self.events[:] = [*map(self.translated, self.events)], []
            self.tell_server(*events)
            self.committed = self.run.round
            frames, self.in_flight = self.in_flight, []
            self.directory.send((self.nodes[node], frame) for _, node, frame in frames)

    def translated(self, event):
        """To the numbers by which the checks know the devices."""
        node = (event.node - 2) >> 4
        self.nodes[node] = event.node
        if isinstance(event, Joined):
            return Joined(node, str(node), str(node))
        return Received(node, event.frame) if isinstance(event, Received) else type(event)(node)

    def heal(self):
        """Once the faults end, the run must get on through the broker with no one's help."""
        self.faulty = False
        self.tally["rounds among faults"] += self.run.round
        for step in count():
            assert step < 10_000, "the run is stuck"
            if self.run.round >= ROUNDS:
                return super().heal()
            self.go_on()
