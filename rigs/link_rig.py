"""A gateway's events, and devices on threads."""

import queue
import threading
import time
from concurrent.futures import Future

from flare_client.link.connection import serve
from flare_client.link.responder import Answer
from flare_client.options import Options
from flare_common.protocol.link import TIMING

WAIT = 30


def eventually(condition, seconds=WAIT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


class Events:
    def __init__(self, gateway):
        self.gateway = gateway
        self.queue = queue.SimpleQueue()
        gateway.attach(self.queue.put)

    def next(self, kind, seconds=WAIT):
        event = self.queue.get(timeout=seconds)
        assert isinstance(event, kind), event
        return event

    def ask(self, node, frame, seconds=WAIT):
        self.gateway.send([(node, frame)])
        return self.queue.get(timeout=seconds).frame


class Device:
    """`serve` on a thread, with a function as its responder."""

    def __init__(self, port, state, invite=None, answer=Answer, host="127.0.0.1", **options):
        self.answer = answer
        self.idled = 0
        self.stop = threading.Event()
        self.outcome = Future()
        timing = options.pop("timing", TIMING)
        given = Options.model_construct(server=f"{host}:{port}", invite=invite, **options)
        arguments = (given, state, state.name, self.stop, timing)
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()

    def idle(self):
        self.idled += 1

    def _run(self, *arguments):
        try:
            self.outcome.set_result(serve(self, *arguments))
        except Exception as error:
            self.outcome.set_exception(error)

    def close(self):
        self.stop.set()
        self._thread.join(WAIT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
