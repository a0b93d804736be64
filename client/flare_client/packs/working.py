"""The worker's own side: a device that gets its frames through a pipe, and not from the link."""

import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from flare_client.options import Options
from flare_common.console.command import importing, log_to_terminal, stop_on_signals
from flare_common.errors import FlareError

if TYPE_CHECKING:
    from flare_client.rounds.device import Device

_IDLE_SECONDS = 1


def main() -> None:
    # The task may print or read, so the pipes move out of its way.
    down, up = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    stop, frames = stop_on_signals(), queue.SimpleQueue[bytes | None]()
    log_to_terminal()

    def say(message: object) -> None:
        pickle.dump(message, up)
        up.flush()

    options, task = pickle.load(down)
    threading.Thread(target=_listen, args=(down, frames, stop), daemon=True).start()
    code = 0
    try:
        device = _device(options, task, stop)
        try:
            while not stop.is_set():
                with suppress(queue.Empty):
                    if (frame := frames.get(timeout=_IDLE_SECONDS)) is not None:
                        say(device.answer(frame))
                    del frame  # It may be huge, and the next far off.
                device.idle()
        except FlareError:
            device.save()
            raise
        device.close()
    except FlareError as error:
        say(error)
        code = error.exit_code
    sys.stdout.flush()
    os._exit(code)  # Threads that the task has left must not hold up the next.


def _device(options: Options, task: Path | None, stop: threading.Event) -> "Device":
    with importing():
        from flare_client.assembly import assemble_device

    return assemble_device(options, stop, task)[0]


def _listen(
    down: IO[bytes], frames: queue.SimpleQueue[bytes | None], stop: threading.Event
) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            if (frame := pickle.load(down)) is None:
                stop.set()
            frames.put(frame)
            del frame
    os._exit(1)  # The supervisor is gone, and its successor will want the state folder.


if __name__ == "__main__":
    main()
