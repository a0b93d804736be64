"""A device's connection: the link lives in its own thread, and answers are made in the caller's."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from flare_client.link.dialer import Dialer
from flare_client.link.responder import Answer, Responder
from flare_client.options import Options
from flare_common.errors import FlareError
from flare_common.protocol.link import TIMING, Timing

_Requests = queue.SimpleQueue[tuple[bytes, Future[Answer]] | None]

_IDLE_SECONDS = 1
_POLL_SECONDS = 0.2


def serve(
    responder: Responder,
    options: Options,
    state: Path,
    name: str,
    stop: threading.Event,
    timing: Timing = TIMING,
    overhear: Callable[[bytes], None] = lambda frame: None,
) -> None:
    """Answer the server until the run is finished or `stop` is set, reconnecting for ever.

    `overhear` sees each frame as it arrives, even while an earlier one is being answered.
    Raises FlareError for what only a person can mend.
    """
    requests: _Requests = queue.SimpleQueue()

    async def ask(frame: bytes) -> Answer:
        overhear(frame)
        # Losing the stream cancels this future, so its answer cannot go out on a later one.
        answer: Future[Answer] = Future()
        requests.put((frame, answer))
        return await asyncio.wrap_future(answer)

    with _running(Dialer(ask, options, state, name, timing)) as link:
        link.add_done_callback(lambda _: requests.put(None))
        fatal = _respond(responder, requests, options.stay, stop, linger=2 * timing.probe)
        if fatal:
            raise FlareError(fatal)
        if link.done():
            link.result()


def _respond(
    responder: Responder, requests: _Requests, stay: bool, stop: threading.Event, linger: float
) -> str:
    """Work until the link ends. Return the last answer's `fatal`."""
    fatal = ""
    idled = time.monotonic()
    # The server may be gone for good by the time a last answer is ready.
    give_up = math.inf
    while not stop.is_set() and time.monotonic() < give_up:
        if time.monotonic() - idled >= _IDLE_SECONDS:
            responder.idle()
            idled = time.monotonic()
        try:
            request = requests.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        if request is None:
            break
        frame, future = request
        if future.set_running_or_notify_cancel():
            answer = responder.answer(frame)
            future.set_result(answer)
            fatal = "" if answer.wrong_server else answer.fatal
            last = fatal or (answer.finished and not stay)
            give_up = time.monotonic() + linger if last else math.inf
            del answer
        del request, frame, future  # They may be huge, and the next request far off.
    return fatal


@contextmanager
def _running(dialer: Dialer) -> Iterator[Future[None]]:
    outcome: Future[None] = Future()
    loop = asyncio.new_event_loop()
    task = loop.create_task(dialer.run())

    def run() -> None:
        try:
            loop.run_until_complete(task)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            # Closing a socket takes one more turn of the loop.
            loop.run_until_complete(asyncio.sleep(0))
            loop.close()

    thread = threading.Thread(target=run, name="link", daemon=True)
    thread.start()
    try:
        yield outcome
    finally:
        with suppress(RuntimeError):  # The loop has closed already.
            loop.call_soon_threadsafe(task.cancel)
        thread.join()
