"""Simulated devices at work: all in this process, or a crew of them on each core."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from flare_client.rounds.device import SAVE_EVERY, Device
from flare_common.errors import FlareError
from flare_lab.request_log import RequestLog
from flare_server.transport import Event, Joined, Received

FEWEST_DEVICES = 50
"""A smaller fleet stays in one process, where a debugger reaches the task."""
_LOG = "requests"
_DIED = "A process of simulated devices has died, perhaps for want of memory. Try --threads 1."


def crew_count(devices: int, processor: torch.device) -> int:
    """One for each of torch's threads. They are forked, as a notebook's task cannot be pickled."""
    forks = sys.platform == "linux" and not multiprocessing.current_process().daemon
    spreads = forks and devices >= FEWEST_DEVICES and processor.type == "cpu"
    return min(torch.get_num_threads(), devices) if spreads else 1


class Crew:
    """Devices that take turns, and the log of what they were asked."""

    def __init__(self, devices: Mapping[int, Device], path: Path, most_logged: float) -> None:
        self._devices, self._most_logged = devices, most_logged
        self._log = RequestLog(path, devices)
        self._save_at = time.monotonic() + SAVE_EVERY

    def replay(self, logs: Sequence[Path]) -> None:
        for path in logs:
            self._log.replay(path)
        for device in self._devices.values():
            device.save()

    def answer(self, frames: Iterable[tuple[int, bytes]]) -> list[bytes]:
        replies = []
        for node, frame in frames:
            self._log.note(node, frame)
            answer = self._devices[node].answer(frame)
            if answer.fatal:
                raise FlareError(answer.fatal)
            replies.append(answer.frame)
        self._log.flush()
        if self._log.size > self._most_logged or time.monotonic() > self._save_at:
            self.save()
        return replies

    def save(self, _: None = None) -> None:
        self._log.save_devices()
        self._save_at = time.monotonic() + SAVE_EVERY

    def close(self) -> None:
        self._log.close()


class Crews:
    """A transport whose devices answer before `send` returns."""

    def __init__(self, names: Sequence[str], crews: Crew | Sequence[Connection]) -> None:
        self._names, self._crews = names, crews
        self._count = 1 if isinstance(crews, Crew) else len(crews)

    def attach(self, deliver: Callable[[Event], None]) -> None:
        self._deliver = deliver
        for node, name in enumerate(self._names):
            deliver(Joined(node, name, name))

    def send(self, frames: Iterable[tuple[int, bytes]]) -> None:
        frames, count = list(frames), self._count
        shares = [[frame for frame in frames if frame[0] % count == n] for n in range(count)]
        replies = [*map(iter, self._have_each("answer", shares))]
        for node, _ in frames:
            self._deliver(Received(node, next(replies[node % count])))

    def limit_frames(self, size: int) -> None:
        """These devices are trusted."""

    def have_all(self, job: str, argument: object = None) -> None:
        self._have_each(job, [argument] * self._count)

    def _have_each(self, job: str, arguments: Sequence[object]) -> list[Any]:
        if isinstance(self._crews, Crew):
            return [getattr(self._crews, job)(*arguments)]
        try:
            for pipe, argument in zip(self._crews, arguments, strict=True):
                pipe.send((job, argument))
            results = [pipe.recv() for pipe in self._crews]
        except (EOFError, OSError):
            raise FlareError(_DIED) from None
        for result in results:
            if isinstance(result, FlareError):
                raise result
        return results


@contextmanager
def at_work(
    devices: Sequence[Device], count: int, folder: Path, most_logged: float, resumes: bool
) -> Iterator[Crews]:
    """Share the devices among `count` crews. Unless there is an error, they end up saved."""
    left_behind = sorted(folder.glob(f"{_LOG}*"))
    logs = [folder / (f"{_LOG}-{n}" if n else _LOG) for n in range(count)]

    def crew(n: int) -> Crew:
        return Crew(dict(list(enumerate(devices))[n::count]), logs[n], most_logged / count)

    with ExitStack() as stack:
        hands: Crew | list[Connection]
        if count > 1:
            hands = stack.enter_context(_forked(crew, count))
        else:
            hands = stack.enter_context(closing(crew(0)))
        crews = Crews([device.name for device in devices], hands)
        # The logs may be of another number of crews, so all read them all before any is emptied.
        crews.have_all("replay", left_behind if resumes else [])
        for path in {*left_behind} - {*logs}:
            path.unlink()
        crews.have_all("save")
        yield crews
        crews.have_all("save")


@contextmanager
def _forked(crew: Callable[[int], Crew], count: int) -> Iterator[list[Connection]]:
    if sys.platform != "linux":
        raise NotImplementedError
    context, pipes = multiprocessing.get_context("fork"), list[Connection]()
    with ExitStack() as stack:
        for n in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            process = context.Process(target=_work, args=(crew, n, theirs, pipes), name="devices")
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield pipes


def _work(make: Callable[[int], Crew], n: int, pipe: Connection, others: list[Connection]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent ends the run cleanly.
        signal.signal(number, signal.SIG_IGN)
    for other in others:
        other.close()
    torch.set_num_threads(1)
    crew, parent = make(n), os.getppid()

    def while_wanted(frames: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        for frame in frames:
            if os.getppid() != parent:
                raise EOFError
            yield frame

    with suppress(EOFError, ConnectionError):
        while True:
            job, argument = pipe.recv()
            try:
                result = getattr(crew, job)(while_wanted(argument) if job == "answer" else argument)
            except FlareError as error:
                result = error
            pipe.send(result)
