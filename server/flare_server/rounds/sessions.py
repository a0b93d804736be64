"""The conversation with each connected device: one request, one reply, and again."""

import logging
import math
import random
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from flare_common.errors import printable
from flare_common.model.layout import BLOCK_BYTES
from flare_common.protocol.brief import next_ticket
from flare_common.protocol.buffers import payload_bytes, write_buffers
from flare_common.protocol.greeting import ROUND_PROTOCOL, brief_id
from flare_common.protocol.link import TIMING
from flare_common.protocol.wire import round_pb2 as wire
from flare_server.rounds.catch_up import CatchUp, Step, Steps
from flare_server.rounds.pace import Pace
from flare_server.rounds.poll import Poll, Polls
from flare_server.rounds.spread import Spread
from flare_server.storage import privacy
from flare_server.storage.roster import Activity, DeviceRecord
from flare_server.storage.run import Run
from flare_server.transport import Event, Joined, Received

log = logging.getLogger(__name__)

OUTCOMES = {"train": "update", "calibrate": "buffers", "validate": "scores", "finish": "done"}
SUPERNODE_CHUNK = 64_000_000
"""A stock SuperNode starts a process for each message, so it gets few and large ones."""
REST_WORTH_TELLING = 2.5 * TIMING.heartbeat
"""Through a shorter one, heartbeats cost a device less than a request of its own."""
RECENT_UPDATES = 3
LONGEST_PARKING = 3600.0
RECOVERY_BYTES = 64_000
PACK_PART_BYTES = 30_000
"""The most of a pack that a cut in the link wastes."""
_NO_STEP = Step(b"", 0, None)
_TICKET, _TICKET_TAG = struct.Struct("<BI"), wire.Request(ticket=1).SerializeToString()[0]


@dataclass(slots=True, eq=False)
class Session:
    """Lasts from a device's joining until it leaves or joins again."""

    node: int
    device: DeviceRecord | None
    """None until a device that the transport cannot vouch for says who it is."""
    chunk: int
    ticket: int = 0
    busy: bool = False
    """A request is out."""
    asked: Poll | None = None
    asked_at: float = 0
    checked: bool = False
    """That request carries a digest."""
    catch_up: CatchUp | None = None
    """None until the device has answered the greeting."""
    parked: bool = False
    """It failed outside a job, and is left alone until the first poll after `parked_until`."""
    parked_until: float = 0
    parking: float = 0
    """How long it is left alone after its next refusal to join."""
    rests_until: float = 0
    due_at: float = 0
    """If its rest was made longer than the fleet's, when that ends."""
    buffers_round: int = -1
    forgot_since: int | None = None
    recent: tuple[float, ...] = ()
    """How long its last updates took."""

    def always_over(self, seconds: float) -> bool:
        return len(self.recent) == RECENT_UPDATES and min(self.recent) > seconds


class Sessions:
    """Brings each device to the global model, and puts the open poll to it."""

    def __init__(
        self,
        run: Run,
        polls: Polls,
        pace: Pace,
        clock: Callable[[], float],
        tickets: random.Random,
        on_change: Callable[[DeviceRecord], None],
    ) -> None:
        """`on_change` hears of a device that is named, becomes ready, or ceases to be."""
        self.spread = Spread[Session]()
        self.outbox: list[tuple[int, bytes]] = []
        self.by_device: dict[DeviceRecord, Session] = {}
        self.ready: dict[DeviceRecord, Session] = {}
        """Those whose replica is whole, though perhaps some rounds old."""
        self.nodes: dict[DeviceRecord, int] = {}
        """Where each device is, or was last."""
        self.rests_end = 0.0
        """When the longest rest that a device has been told of is over."""
        self._run = run
        self._polls = polls
        self._pace = pace
        self._quiet_until = 0.0
        self._clock = clock
        self._tickets = tickets
        self._greeting = wire.Greeting(
            version=ROUND_PROTOCOL, brief=brief_id(run.brief), plan=run.settings.plan
        )
        self._by_node: dict[int, Session] = {}
        self._parked: dict[Session, None] = {}
        self._exporters: dict[Session, None] = {}
        """Those that want the buffers whenever there are new ones."""
        self._steps = Steps(run)
        self._on_change = on_change

    def ask_all(self, poll: Poll, awaited: set[DeviceRecord]) -> None:
        self._polls.open(poll, awaited)
        self._quiet_until = 0
        now = self._clock()
        self.spread.fit(len(self.ready), self._run.every)
        rested = [session for session in self._parked if now >= session.parked_until]
        for session in rested:
            session.parked = False
            del self._parked[session]
        for session in (*rested, *self._concerned(poll, now)):
            self._ask(session)

    def ask_those_due(self) -> None:
        for session in self.spread.due(self._clock()):
            if self._by_node.get(session.node) is session:
                self._ask(session)

    def _concerned(self, poll: Poll, now: float) -> Iterable[Session]:
        """Those outside a sample are passed over, unless there may be news for them."""
        rests = poll.quiet_until - now >= REST_WORTH_TELLING or self._run.settings.plan
        if poll.invited is None or (rests and poll.job == "train"):
            return self._by_node.values()
        invited = sorted(poll.invited, key=lambda device: device.id)
        concerned = [*filter(None, map(self.by_device.get, invited))]
        if poll.job == "train" and self._run.model.buffers_round == poll.round:
            concerned += [each for each in self._exporters if each.device not in poll.invited]
        return concerned

    def rest_until(self, moment: float) -> None:
        """No poll opens before then. Under a plan, heartbeats would cost more than saying so."""
        if self._run.settings.plan and self._run.waits:
            self._quiet_until = moment
            for session in self._by_node.values():
                self._ask(session)

    def may_come(self, device: DeviceRecord) -> bool:
        """Whether a device that is not ready may be in time: it is away, or being greeted."""
        session = self.by_device.get(device)
        return session is None or not (session.catch_up or session.parked)

    def handle(self, event: Event) -> None:
        session = self._by_node.get(event.node)
        if isinstance(event, Received):
            if session and session.busy:
                self._receive(session, event.frame)
            return
        if session:
            self._drop(session)
        if isinstance(event, Joined):
            chunk = BLOCK_BYTES if event.identity else SUPERNODE_CHUNK
            if plan := self._run.settings.plan:  # A device that pauses loses the request in hand.
                chunk = min(chunk, plan // 16)
            session = self._by_node[event.node] = Session(event.node, None, chunk)
            if event.identity:
                self._identify(session, event.identity, event.name)
            self._ask(session)

    def _identify(self, session: Session, identity: str, name: str) -> DeviceRecord:
        device = session.device = self._run.devices[identity]
        if other := self.by_device.get(device):
            self._drop(other)
        self.by_device[device] = session
        device.name = printable(name, 64) or f"device-{device.id}"
        device.last_contact = self._clock()
        self.nodes[device] = session.node
        self._on_change(device)
        return device

    def _drop(self, session: Session) -> None:
        del self._by_node[session.node]
        self._parked.pop(session, None)
        self._exporters.pop(session, None)
        if device := session.device:
            del self.by_device[device]
            self._make_unready(device)
            self._show(device, "offline")
            # Between paced rounds devices hang up, so there they are given time to come back.
            poll = self._polls.current
            if poll and poll.job != "finish" and not self._run.settings.every:
                self._polls.excuse(device)

    def _make_ready(self, device: DeviceRecord, session: Session) -> None:
        if device not in self.ready:
            self.ready[device] = session
            self._on_change(device)

    def _make_unready(self, device: DeviceRecord) -> None:
        if self.ready.pop(device, None):
            self._on_change(device)

    def _show(self, device: DeviceRecord, activity: Activity) -> None:
        device.activity = activity
        self._run.devices.unsaved.add(device)

    def _ask(self, session: Session) -> None:
        """Send the session's next request, if it is free and there is one."""
        if not (session.busy or session.parked):
            self._send_next(session)
        if device := session.device:
            trains = session.busy and session.asked and session.asked.job == "train"
            idle: Activity = "ready" if device in self.ready else "catching up"
            self._show(device, "training" if trains else idle)

    def _send_next(self, session: Session) -> None:
        device = session.device
        if device is None or session.catch_up is None:
            self._send(session, wire.Request(greeting=self._greeting))
            return
        poll = self._polls.wanted_from(device)
        if device in self.ready and poll is None and not self._has_news(session, device):
            return
        if session.due_at and session.due_at > self._clock() and self._polls.trains:
            self.spread.hold(session, session.due_at)
            return
        request, step = wire.Request(), self._steps.next_for(session.catch_up)
        size = step.size
        if step.expected is None:
            poll = None
            self._make_unready(device)
        else:
            self._add_rest(request, session, device, poll)
            if session in self._exporters or (poll and poll.job == "validate"):
                size += self._add_buffers(request, session)
        if poll:
            size += self._add_job(request, session, device, poll)
        self._polls.count_traffic(device, down=size)
        self._send(session, request, poll, step)

    def _add_job(
        self, request: wire.Request, session: Session, device: DeviceRecord, poll: Poll
    ) -> int:
        job, run = getattr(request, poll.job), self._run
        job.SetInParent()
        if poll.configs:
            job.config = poll.configs.get(device, poll.configs.get(None, ""))
        if poll.job != "train":
            return 0
        job.counted = device.counted
        if poll.inspected:
            job.wants_metrics = True
        if run.model.algorithm.schedule:
            job.loss_ratio = run.loss_ratio
        if run.settings.protects_examples:
            fleet = run.record.get("devices") or math.ceil(len(self.ready) * run.settings.sample)
            job.privacy.CopyFrom(privacy.terms_for(device, run.settings, run.round, fleet))
        since, session.forgot_since = session.forgot_since, None
        if since is None:
            return 0
        # The device has lost its record of what counted, so it is sent those updates again.
        job.recovery.SetInParent()
        job.recovery.draws.update(device.draws or {})
        if not run.journal.facts.forgotten <= since < device.counted:
            return 0
        updates = run.journal.updates_of(device.id, since, RECOVERY_BYTES) or {}
        job.recovery.complete = bool(updates)
        job.recovery.updates.update(updates)
        return sum(map(len, updates.values()))

    def _has_news(self, session: Session, device: DeviceRecord) -> bool:
        """Whether a device that the round leaves out still needs buffers to export, or a rest."""
        poll = self._polls.current
        if poll and (poll.job != "train" or device in poll.answers):
            return False
        untold = self._quiet_for(device) - max(session.rests_until, self._clock())
        exports = poll is not None and session in self._exporters
        return untold >= REST_WORTH_TELLING or (exports and self._lacks_buffers(session))

    def _next_round(self) -> float:
        """Until when the fleet will be asked nothing more, or 0."""
        poll = self._polls.current
        return poll.quiet_until if poll else self._quiet_until

    def _quiet_for(self, device: DeviceRecord) -> float:
        """The same for one device."""
        if not (until := self._next_round()):
            return 0
        until += self.spread.delay_of(device)
        return max(until, device.held_until) if self._run.settings.plan else until

    def _add_rest(
        self, request: wire.Request, session: Session, device: DeviceRecord, poll: Poll | None
    ) -> None:
        if not (next_round := self._next_round()):
            session.rests_until = 0
            return
        now = self._clock()
        # One that is away gets this request only when it is back, and counts its rest from then.
        start = max(now, session.rests_until) if device.held_until > now else now
        if device.held_until <= now and (poll or device.counted == self._run.round):
            self._pace.hold_back(device, next_round)
        session.rests_until = until = self._quiet_for(device)
        if until > start:
            request.rest = int(until - start)
        if until > self.rests_end:
            self.rests_end = until
        if delay := self.spread.delay_of(device):
            session.due_at = next_round + delay

    def _add_buffers(self, request: wire.Request, session: Session) -> int:
        if not self._lacks_buffers(session):
            return 0
        request.buffers.CopyFrom(write_buffers(self._run.model.buffers, self._run.layout))
        session.buffers_round = self._run.round
        return payload_bytes(request.buffers)

    def _lacks_buffers(self, session: Session) -> bool:
        return session.buffers_round != self._run.model.buffers_round == self._run.round

    def _send(
        self,
        session: Session,
        request: wire.Request,
        poll: Poll | None = None,
        step: Step = _NO_STEP,
    ) -> None:
        greeted = session.catch_up is not None
        session.ticket = next_ticket(session.ticket) if greeted else self._tickets.getrandbits(32)
        session.checked = step.expected is not None
        session.busy, session.asked, session.asked_at = True, poll, self._clock()
        # Serialised messages, put end to end, are read as one.
        ticket = _TICKET.pack(_TICKET_TAG, session.ticket)
        frame = b"".join((ticket, step.fields, request.SerializeToString()))
        self.outbox.append((session.node, frame))

    def _receive(self, session: Session, frame: bytes) -> None:
        try:
            reply = wire.Reply.FromString(frame)
            if reply.ticket != session.ticket:
                return
            session.busy = False
            if session.device:
                session.device.last_contact = self._clock()
                if reply.HasField("usage"):
                    self._pace.hear(session.device, reply.usage)
            if session.device is None or session.catch_up is None:
                self._greeted(session, reply)
            else:
                self._answered(session, session.device, session.catch_up, reply)
        except (DecodeError, ValueError) as error:
            self._park(session, str(error))
        self._ask(session)

    def _park(self, session: Session, cause: str) -> None:
        session.busy, session.parked, session.catch_up = False, True, None
        self._parked[session] = None
        if session.device is None:
            log.warning("Node %d: %s", session.node, printable(cause))
            return
        self._make_unready(session.device)
        self._polls.blame(session.device, cause)
        self._polls.excuse(session.device)

    def _greeted(self, session: Session, reply: wire.Reply) -> None:
        if reply.HasField("unbriefed"):
            self._send(session, wire.Request(brief=self._run.brief))
            return
        if reply.HasField("wants_pack") and session.device and (pack := self._run.task.pack):
            data = pack.data[reply.wants_pack :][:PACK_PART_BYTES]
            self._polls.count_traffic(session.device, down=len(data))
            part = wire.PackPart(offset=reply.wants_pack, data=data)
            self._send(session, wire.Request(pack_part=part))
            return
        if reply.HasField("failure"):
            # One that cannot join this run must not pay for saying so in every round.
            session.parked_until = self._clock() + session.parking
            session.parking = min(2 * session.parking + 1, LONGEST_PARKING)
        if not reply.HasField("status"):
            raise ValueError(reply.failure.text or "it did not answer the greeting")
        status = reply.status
        device = session.device or self._identify(
            session, f"node:{printable(status.identity, 64) or session.node}", status.name
        )
        ours = self._run.task.digest
        device.other_task = bool(ours) and status.task_digest not in ("", ours)
        session.ticket = status.ticket
        if status.exports:
            self._exporters[session] = None
        else:
            self._exporters.pop(session, None)
        session.catch_up = CatchUp(status.round, session.chunk)
        session.buffers_round, session.forgot_since, session.parking = -1, None, 0
        if status.whole:
            self._make_ready(device, session)
        self._run.devices.conclude(device, "")

    def _answered(
        self, session: Session, device: DeviceRecord, catch_up: CatchUp, reply: wire.Reply
    ) -> None:
        poll, outcome = session.asked, reply.WhichOneof("outcome")
        if outcome == "lost":
            session.catch_up = None
            self._make_unready(device)
        elif outcome == "digests":
            catch_up.compare(reply.digests, self._run)
            self._make_unready(device)
        elif poll is None and outcome == "done":
            if session.checked:
                self._make_ready(device, session)
        elif poll and poll.job == "train" and outcome == "forgot_since":
            session.forgot_since = reply.forgot_since
        elif poll and outcome in (OUTCOMES[poll.job], "skipped", "failure"):
            self._make_ready(device, session)
            if self._polls.take(device, poll, reply, self._clock() - session.asked_at):
                session.recent = (*session.recent[1 - RECENT_UPDATES :], device.seconds)
        else:
            raise ValueError(reply.failure.text or "its reply does not answer the request")
