"""What thousands of streams need of the process: open files, and a patient garbage collector."""

import gc
import sys
from functools import cache

from flare_server.gateway.connections import LIMITS, Limits
from flare_server.gateway.stream import Stream

if sys.platform != "win32":  # Windows sets no limit on sockets.
    import resource

_SPARE_FILES = 256
_OBJECTS_A_DEVICE, _MOST_OBJECTS = 50, 1_000_000
_devices = 0


@cache
def dedicate_process() -> None:
    """Fit a process that is the server's own to thousands of devices. A library never calls it."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if _files(LIMITS, soft) < (files := _files(LIMITS, hard)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    # A round replaces a few objects for every stream. At its usual threshold the collector then
    # walks all streams again and again, which doubles the round's processor time.
    usual = gc.get_threshold()[0]

    def fit_threshold(*_: object) -> None:
        objects = _OBJECTS_A_DEVICE * max(len(Stream.alive), _devices)
        gc.set_threshold(max(usual, min(objects, _MOST_OBJECTS)))

    gc.callbacks.append(fit_threshold)


def expect_devices(count: int) -> None:
    """Tell a dedicated process of its run's devices, whose streams may be elsewhere."""
    global _devices
    _devices = count


def most_connections(limits: Limits) -> int:
    """How many the limit on open files allows, with room left for the journal."""
    files = _files(limits, sys.maxsize)
    if sys.platform != "win32":
        files = _files(limits, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    return max(files - _SPARE_FILES, files // 2)


def _files(limits: Limits, most: int) -> int:
    wanted = limits.devices + 4 * limits.strangers + _SPARE_FILES
    return wanted if most < 0 else min(wanted, most)  # Linux writes no limit as -1.
