"""Driving the coordinator with real transports and the real clock."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from flare_server.rounds.coordinator import Coordinator
from flare_server.status.liveness import marked_live
from flare_server.status.page import write_report
from flare_server.storage.journal import Record
from flare_server.storage.run import Run
from flare_server.transport import Event, Transport

STOP_CHECK = 0.2
SAVE_DEVICES_EVERY = 2.0


def serve(
    run: Run,
    transports: Sequence[Transport],
    stop: threading.Event | None = None,
    on_round: Callable[[Record], None] = lambda record: None,
    *,
    attempts: int | None = None,
) -> bool:
    """Run until the last round or until `stop` is set. Returns whether the run is complete.

    However that ends, the run's folder gets its report.
    """
    # The gap after such a round is not running time.
    run.save(resumed_after=sorted({*run.facts.get("resumed_after", ()), run.round}))
    epoch = time.time() - time.monotonic()  # Dates that never jump while this process lives.

    def clock() -> float:
        return epoch + time.monotonic()

    try:
        with marked_live(run.folder):
            coordinator = Coordinator(run, clock, on_round, attempts=attempts)
            _pump(coordinator, transports, stop or threading.Event(), clock)
            complete = run.complete and run.reported
            # The round that a stop cuts short is asked again, but its deltas are not sent again.
            sent = coordinator.answers.take_traffic()["down_bytes"]
            run.save(state="complete" if complete else "stopped", unreported_down_bytes=sent)
            return complete
    finally:
        write_report(run.folder)


def _pump(
    coordinator: Coordinator,
    transports: Sequence[Transport],
    stop: threading.Event,
    clock: Callable[[], float],
) -> None:
    inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
    routes: dict[int, Transport] = {}

    def deliver(transport: Transport, event: Event) -> None:
        routes[event.node] = transport
        inbox.put(event)

    for transport in transports:
        transport.limit_frames(coordinator.frame_limit)
        transport.attach(partial(deliver, transport))
    save_at = 0.0
    while not coordinator.done:
        if stop.is_set():
            coordinator.stop()
        events = []
        with suppress(queue.Empty):
            wait = coordinator.wake_at - clock()
            events.append(inbox.get(timeout=min(max(wait, 0), STOP_CHECK)))
        events += [inbox.get() for _ in range(inbox.qsize())]
        batches = defaultdict(list)
        for node, frame in coordinator.step(events):
            batches[routes[node]].append((node, frame))
        for transport, frames in batches.items():
            transport.send(frames)
        if clock() >= save_at:
            coordinator.run.save()
            save_at = clock() + SAVE_DEVICES_EVERY
