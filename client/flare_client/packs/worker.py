"""The process that a task runs in, as its supervisor sees it."""

import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flare_client.link.responder import Answer
from flare_client.options import Options
from flare_common.errors import FlareError

SAVE_SECONDS = 100.0
"""How long a worker has to stop. The systemd unit gives the whole device 120 s."""
_POLL_SECONDS = 0.2


class Died(Exception):
    """The worker has ended unasked. The text says how."""


class Worker:
    """Ending it leaves nothing of its task behind. It ends by itself if this process does."""

    def __init__(self, options: Options, task: Path | None) -> None:
        # With -P, files in the working folder cannot stand in for installed modules.
        command = [sys.executable, "-P", "-m", "flare_client.packs.working"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._said: queue.SimpleQueue[Answer | FlareError] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="worker", daemon=True)
        self._listener.start()
        # Whether to stay after a failure is for the supervisor to decide.
        self._send((options.model_copy(update={"stay": False}), task))

    def ask(self, frame: bytes, give_up: Callable[[], bool]) -> Answer | None:
        """Raises what keeps the task from going on. None means that it has given up waiting."""
        self._send(frame)
        while not give_up():
            ended = self._process.poll()
            with suppress(queue.Empty):
                said = self._said.get(timeout=_POLL_SECONDS)
                if isinstance(said, FlareError):
                    raise said
                if said.fatal:
                    raise FlareError(said.fatal)
                return said
            if ended is not None:
                raise Died(_cause(ended))
        return None

    def stop(self, patience: float = SAVE_SECONDS) -> FlareError | None:
        """Let it save, and then end it. Returns why it could not save."""
        self._send(None)
        deadline = time.monotonic() + patience
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        self._listener.join(_POLL_SECONDS)  # A process that the task has forked may hold the pipe.
        said = [self._said.get() for _ in range(self._said.qsize())]
        return next((error for error in said if isinstance(error, FlareError)), None)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # It has died, which `ask` reports.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._said.put(pickle.load(pipe))


def _cause(code: int) -> str:
    if code >= 0:
        return f"exited with {code}"
    hint = ", as when memory ends" if code == -9 else ""
    return f"died of signal {-code} ({signal.strsignal(-code)}){hint}"
