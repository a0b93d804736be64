"""What simulated devices were asked since they were saved, so that a kill loses nothing.

Saving every device in every round would take longer than training. They are deterministic, so
after a kill each works through its requests again, and is then as it was.
"""

import logging
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from flare_client.rounds.device import Device
from flare_common.console.progress import Meter
from flare_common.protocol.wire import round_pb2 as wire

HEAD = struct.Struct("<iQQI")
"""A record's device or else -1, its mark or else its delta's round, its length, its checksum."""
DELTA = -1
log = logging.getLogger(__name__)


class RequestLog:
    """A device's mark counts its requests, and is saved with its state. Deltas are held once."""

    def __init__(self, path: Path, devices: Mapping[int, Device]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        self._file = path.open("r+b")
        self._devices = devices
        self._rounds: set[int] = set()
        for device in devices.values():
            device.store.mark = device.store.saved_mark()

    @property
    def size(self) -> int:
        return self._file.tell()

    def note(self, node: int, frame: bytes) -> None:
        """Call it before the device answers."""
        request, store = wire.Request.FromString(frame), self._devices[node].store
        for round, delta in _deltas_in(request):
            if round not in self._rounds:
                self._rounds.add(round)
                self._write(DELTA, round, delta)
        request.deltas[:] = [b""] * len(request.deltas)
        if request.WhichOneof("job") in ("calibrate", "validate"):  # They leave no trace.
            request.ClearField(request.WhichOneof("job"))
        if not request.HasField("greeting"):
            store.mark += 1
            self._write(node, store.mark, request.SerializeToString())

    def flush(self) -> None:
        """Call it before the server hears the answers."""
        self._file.flush()

    def replay(self, path: Path) -> None:
        """Redo what the log at `path` holds for these devices."""
        places, meter = dict[int, tuple[int, int]](), Meter(log)
        with path.open("rb") as file:
            total = file.seek(0, os.SEEK_END)
            for node, number, start, data in _records(file, total):
                if node == DELTA:
                    places[number] = start, len(data)
                elif (device := self._devices.get(node)) and number == device.store.mark + 1:
                    request, device.store.mark = wire.Request.FromString(data), number
                    request.deltas[:] = [_read(file, *places[k]) for k, _ in _deltas_in(request)]
                    device.replay(request)
                    doing = "Redoing the devices' unsaved work"
                    meter.show(doing, f"round {request.round}", start, total)

    def save_devices(self) -> None:
        for device in self._devices.values():
            device.save()
        self._file.truncate(self._file.seek(0))
        self._rounds.clear()

    def close(self) -> None:
        self._file.close()

    def _write(self, node: int, number: int, data: bytes) -> None:
        self._file.writelines([HEAD.pack(node, number, len(data), zlib.crc32(data)), data])


def _read(file: BinaryIO, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)


def _records(file: BinaryIO, total: int) -> Iterator[tuple[int, int, int, bytes]]:
    """Up to the first that the kill cut short."""
    start = 0
    while (start := start + HEAD.size) <= total:
        node, number, length, checksum = HEAD.unpack(_read(file, start - HEAD.size, HEAD.size))
        data = _read(file, start, min(length, total - start))
        if len(data) < length or zlib.crc32(data) != checksum:
            return
        yield node, number, start, data
        start += length


def _deltas_in(request: wire.Request) -> Iterator[tuple[int, bytes]]:
    return enumerate(request.deltas, start=request.round - len(request.deltas) + 1)
