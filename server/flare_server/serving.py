"""The one place where a server is assembled: a run, its transports and the real clock."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from flare_common.errors import FlareError, TransientError
from flare_common.settings import Settings
from flare_common.task import Task
from flare_server.fleet.of_run import fleet_of_run
from flare_server.gateway.broker.address import Broker
from flare_server.gateway.gateway import Gateway
from flare_server.gateway.process import expect_devices
from flare_server.progress import log_ending, watched
from flare_server.rounds.coordinator import Coordinator
from flare_server.rounds.poll import Turn
from flare_server.rounds.scoring import Evaluation
from flare_server.status.liveness import marked_live
from flare_server.status.page import write_report
from flare_server.storage.journal import journal_path
from flare_server.storage.metrics_file import Record
from flare_server.storage.opening import open_run
from flare_server.storage.run import Run
from flare_server.transport import Event, Transport

log = logging.getLogger(__name__)

STOP_CHECK = 0.2
SAVE_EVERY, LONGEST_UNSAVED = 2.0, 60.0
DEVICES_SAVED_A_SECOND = 500
"""For status, between the rounds, which save them all."""


@dataclass(frozen=True)
class ServerOptions:
    """Where a server listens and what it shows. These are the flags of `flare-server run`."""

    data: Path | None = None
    listen: str | None = None
    """With None there is no gateway in this process."""
    fleet: Path | None = None
    insecure: bool = False
    certificate: tuple[Path, Path] | None = None
    status: str | None = None
    status_names: Iterable[str] = ()
    tensorboard: bool = False
    wait: float = 0
    """How long a predecessor may take to give up the folder, and the port."""
    broker: Broker | None = None

    @property
    def has_gateways(self) -> bool:
        return bool(self.listen or self.broker)


class Server:
    """Steps a coordinator with what its transports report, and has them send its frames."""

    def __init__(
        self,
        coordinator: Coordinator,
        transports: Sequence[Transport],
        stop: threading.Event | None = None,
    ) -> None:
        self.coordinator, self.run = coordinator, coordinator.run
        self.stop = stop or threading.Event()
        self.inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.routes: dict[int, Transport] = {}
        self._save_at, self._devices_saved = 0.0, _clock()
        self._round_saved = self.run.round
        self._gateways = [transport for transport in transports if isinstance(transport, Gateway)]
        for transport in transports:
            transport.limit_frames(coordinator.frame_limit)
            transport.attach(partial(self._deliver, transport))

    @property
    def complete(self) -> bool:
        return self.run.complete and not self.coordinator.reporter.behind

    def next_turn(self) -> Turn | None:
        """Serve until a steered coordinator pauses, or else until the run ends or is stopped."""
        coordinator = self.coordinator
        while not coordinator.done:
            if self.stop.is_set():
                coordinator.stop()
            # What a strategy has just seen must not change before it takes effect.
            events = [] if coordinator.turn else self.events(coordinator.wake_at - _clock())
            self.send(coordinator.step(events))
            if _clock() >= self._save_at:
                self._save()
            if coordinator.turn:
                return coordinator.turn
        return None

    def run_out(self) -> None:
        self.coordinator.steered = False
        self.next_turn()

    def events(self, wait: float = 0) -> list[Event]:
        with suppress(queue.Empty):
            first = self.inbox.get(timeout=min(max(wait, 0), STOP_CHECK))
            return [first, *(self.inbox.get() for _ in range(self.inbox.qsize()))]
        return []

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        batches = defaultdict(list)
        for node, frame in frames:
            batches[self.routes[node]].append((node, frame))
        for transport, batch in batches.items():
            transport.send(batch)

    def _save(self) -> None:
        run, now = self.run, _clock()
        expect_devices(len(run.devices))
        states = (state for gateway in self._gateways for state in gateway.states())
        run.journal.facts.gateways = [*map(asdict, states)]
        if self._round_saved != run.round:
            self._round_saved, self._devices_saved = run.round, now - SAVE_EVERY
        wait = min(len(run.devices.unsaved) / DEVICES_SAVED_A_SECOND, LONGEST_UNSAVED)
        if wait <= SAVE_EVERY or now >= self._devices_saved + wait:
            run.save()
            self._devices_saved = now
        else:
            run.journal.save()
        self._save_at = _clock() + SAVE_EVERY

    def _deliver(self, transport: Transport, event: Event) -> None:
        self.routes[event.node] = transport
        self.inbox.put(event)


@contextmanager
def assembled(
    folder: Path,
    task: Task,
    settings: Settings,
    options: ServerOptions,
    stop: threading.Event,
    transports: Sequence[Transport] = (),
    evaluation: Evaluation | None = None,
) -> Iterator[Server]:
    """Open the run, its gateway and its status page, for `flare-server run` or a strategy."""
    if settings.label:
        if options.insecure or not options.has_gateways:
            raise FlareError(
                "Only invited devices have labels. Listen with TLS, or drop the label."
            )
        transports = ()  # Flower's nodes have none.
    with ExitStack() as stack:
        run = stack.enter_context(open_run(folder, task, settings, options.data, wait=options.wait))
        if options.has_gateways:
            transports = [_open_gateway(run, options, stop, stack), *transports]
        shown = options.status, options.status_names, options.tensorboard
        on_round = stack.enter_context(watched(folder, settings.rounds, *shown))
        coordinator = Coordinator(run, _clock, on_round, evaluation=evaluation, scores_beside=True)
        with _serving(coordinator, transports, stop) as server:
            yield server
        log_ending(folder, server.complete)


def serve(
    run: Run,
    transports: Sequence[Transport],
    stop: threading.Event | None = None,
    on_round: Callable[[Record], None] = lambda record: None,
    *,
    attempts: int | None = None,
) -> bool:
    """Run until the last round or until `stop` is set. Returns whether the run is complete."""
    with _serving(
        Coordinator(run, _clock, on_round, attempts=attempts), transports, stop
    ) as server:
        server.run_out()
    return server.complete


@contextmanager
def _serving(
    coordinator: Coordinator, transports: Sequence[Transport], stop: threading.Event | None
) -> Iterator[Server]:
    """However it ends, the run's folder gets its report."""
    run, facts = coordinator.run, coordinator.run.journal.facts
    facts.resumed_after = sorted({*facts.resumed_after, run.round})
    run.save()
    try:
        with marked_live(run.folder):
            yield (server := Server(coordinator, transports, stop))
            facts.state = "complete" if server.complete else "stopped"
            facts.paused, facts.notice = False, run.ending
            facts.unreported_down_bytes = coordinator.poller.polls.take_traffic()["down_bytes"]
            run.save()
    finally:
        coordinator.scorer.close()
        write_report(run.folder)


def _open_gateway(
    run: Run, options: ServerOptions, stop: threading.Event, stack: ExitStack
) -> Gateway:
    met = {identity: device.outcome == "revoked" for identity, device in run.devices.items()}
    fleet = fleet_of_run(journal_path(run.folder).parent, options.fleet, options.insecure, met)
    if fleet and options.certificate:
        fleet.use_certificate(*options.certificate)
    give_up, said = time.monotonic() + options.wait, False
    while True:
        try:
            gateway = stack.enter_context(
                Gateway(options.listen, fleet, broker=options.broker, label=run.settings.label)
            )
        except TransientError as error:
            if time.monotonic() >= give_up or stop.wait(0.5):
                raise
            if not said:
                log.info("%s Waiting up to %d s for it.", error, options.wait)
            said = True
        else:
            if options.listen:
                log.info("Listening on port %d.", gateway.port)
            if options.broker:
                log.info("Taking gateways on the broker at %s.", options.broker)
            return gateway


_EPOCH = time.time() - time.monotonic()


def _clock() -> float:
    """Dates that never jump while this process lives."""
    return _EPOCH + time.monotonic()
