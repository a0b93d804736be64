"""The course of a run, as a state machine with no socket and no clock of its own."""

import math
import random
from collections.abc import Callable, Iterable

from flare_common import codec
from flare_server.rounds import evaluating, finishing, training
from flare_server.rounds.divergence import DivergedRunError, Divergence
from flare_server.rounds.poll import Phase, Poller
from flare_server.rounds.scoring import Scorer
from flare_server.storage.journal import Record
from flare_server.storage.run import Run
from flare_server.transport import Event

ENVELOPE_BYTES = 64_000


class Coordinator:
    def __init__(
        self,
        run: Run,
        clock: Callable[[], float],
        on_round: Callable[[Record], None] = lambda record: None,
        *,
        attempts: int | None = None,
        tickets: random.Random | None = None,
    ) -> None:
        """A round that gets too few updates is tried `attempts` times, or without end."""
        self.run = run
        self.done = False
        self.wake_at = -math.inf
        self._on_round = on_round
        self._scorer = Scorer(run)
        self._poller = Poller(run, clock, tickets or random.SystemRandom(), attempts)
        self.sessions, self.answers = self._poller.sessions, self._poller.answers
        self._course = self._run_its_course()
        self._stopping = False

    @property
    def frame_limit(self) -> int:
        """The longest reply that an honest device sends."""
        run, layout = self.run, self.run.layout
        update = run.compressor.limit
        if run.algorithm.schedule:
            update = codec.floats_limit(layout.size, layout.size)
        buffers = sum(spec.held_bytes + 16 for spec in layout.travelling)
        return max(update, buffers, 8 * len(layout.blocks)) + ENVELOPE_BYTES

    def step(self, events: Iterable[Event]) -> list[tuple[int, bytes]]:
        """Take in what has happened, and return the frames to send."""
        for event in events:
            self._poller.handle(event)
        try:
            self.wake_at = next(self._course)
        except StopIteration:
            self.done = True
        except DivergedRunError as error:
            self.run.kept.publish("best")
            self.run.save(state="diverged", cause=str(error))
            raise
        frames, self.sessions.outbox = self.sessions.outbox, []
        return frames

    def stop(self) -> None:
        """Give up whatever is under way. A few more steps then leave the folder in order."""
        if not self._stopping:
            self._course, self._stopping = finishing.stop(self._poller), True
            self.wake_at = -math.inf

    def _run_its_course(self) -> Phase:
        run, poller, divergence = self.run, self._poller, Divergence(self.run)
        if not run.complete or (not run.reported and run.evaluation_needs_devices):
            yield from training.gather(poller)
        while True:
            if not run.reported:
                if run.evaluation_due:
                    yield from evaluating.evaluate(poller, self._scorer)
                run.report()
                self._on_round(run.record)
                divergence.after_round()
            if run.complete:
                break
            yield from training.train(poller, divergence)
        yield from finishing.finish(poller)
