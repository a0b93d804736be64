"""A gateway's events, and devices on threads."""

import queue
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack

from flare_client.link.connection import serve
from flare_client.link.responder import Answer
from flare_client.options import Options
from flare_common.protocol.link import TIMING
from flare_lab.relay import Relay
from flare_server.fleet.register import Fleet
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Joined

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


class Rig(ExitStack):
    """A fleet, its gateway, and devices that reach it through a relay."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.fleet = Fleet(folder / "fleet")
        self.invite = folder / "invite"
        self.invite.write_text(self.fleet.invite(None))

    def start(self, timing=TIMING, secure=True, label=None, **relay):
        self.timing = timing
        fleet = self.fleet if secure else None
        self.gateway = Gateway("127.0.0.1:0", fleet, label=label, timing=timing)
        self.events = Events(self.enter_context(self.gateway))
        self.relay = self.enter_context(Relay(self.gateway.port, **relay))
        return self.events

    def device(self, name="camera", port=None, **options):
        options = {"invite": self.invite, "timing": self.timing} | options
        return self.enter_context(Device(port or self.relay.port, self.folder / name, **options))

    def join(self, **options):
        return self.device(**options), self.events.next(Joined).node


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
