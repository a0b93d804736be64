"""The course of a run, as a state machine with no socket and no clock of its own."""

import math
import random
from collections.abc import Callable, Iterable
from itertools import chain

from flare_common import codec
from flare_server.rounds import evaluating, finishing, training
from flare_server.rounds.divergence import DivergedRunError, Divergence
from flare_server.rounds.poll import Phase, Poll, Turn
from flare_server.rounds.poller import Poller
from flare_server.rounds.reporting import Reporter
from flare_server.rounds.scoring import Evaluation, Scorer
from flare_server.storage.metrics_file import Record
from flare_server.storage.run import Run
from flare_server.transport import Event

ENVELOPE_BYTES = 64_000


class Coordinator:
    """The one round engine. Commands, the simulator and the Flower strategy all step it."""

    def __init__(
        self,
        run: Run,
        clock: Callable[[], float],
        on_round: Callable[[Record], None] = lambda record: None,
        *,
        evaluation: Evaluation | None = None,
        scores_beside: bool = False,
        attempts: int | None = None,
        tickets: random.Random | None = None,
    ) -> None:
        """A round that gets too few updates is tried `attempts` times, or without end."""
        self.run = run
        self.done = False
        self.wake_at = -math.inf
        self.steered = False
        """Whether to pause at each turn."""
        self.turn: Turn | None = None
        """Where the last step paused."""
        self.scorer = Scorer(run, evaluation, beside=scores_beside)
        self.reporter = Reporter(run, self.scorer.due(run.round), on_round)
        self.poller = Poller(run, clock, tickets or random.SystemRandom(), attempts)
        self._course = self._run_its_course()
        self._stopping = False

    @property
    def frame_limit(self) -> int:
        """The longest reply that an honest device sends."""
        algorithm, layout = self.run.model.algorithm, self.run.layout
        update = algorithm.compressor(layout, self.run.settings).limit
        if algorithm.schedule:
            update = codec.floats_limit(layout.size, layout.size)
        buffers = sum(spec.held_bytes + 16 for spec in layout.travelling)
        return max(update, buffers, self.scorer.pool.limit, 8 * len(layout.blocks)) + ENVELOPE_BYTES

    def step(self, events: Iterable[Event], *, go_on: bool = True) -> list[tuple[int, bytes]]:
        """Take in what has happened, and return the frames to send."""
        for event in events:
            self.poller.handle(event)
        if go_on:
            self.poller.sessions.ask_those_due()
            self._go_on()
            self.wake_at = min(self.wake_at, self.poller.sessions.spread.next_due)
        frames, self.poller.sessions.outbox = self.poller.sessions.outbox, []
        return frames

    def stop(self) -> None:
        """Give up whatever is under way. A few more steps then leave the folder in order."""
        if not self._stopping:
            self._course, self._stopping = (
                chain(self._settle(finishing.STOP_GRACE), finishing.stop(self.poller)),
                True,
            )
            self.wake_at = -math.inf

    def _settle(self, patience: float = 0) -> Phase:
        return evaluating.settle(self.run, self.scorer, self.reporter, self.poller.clock, patience)

    def _go_on(self) -> None:
        self.turn, self.wake_at = None, -math.inf
        try:
            if self.scorer.unfinished:
                list(self._settle())
            for pause in self._course:
                if not isinstance(pause, Turn):
                    self.wake_at = pause
                    return
                if self.steered:
                    self.turn = pause
                    return
            self.done = True
        except DivergedRunError as error:
            self.run.kept.publish(best=True)
            self.run.journal.facts.state, self.run.journal.facts.cause = "diverged", str(error)
            self.run.save()
            raise

    def _run_its_course(self) -> Phase:
        run, poller, scorer, reporter = self.run, self.poller, self.scorer, self.reporter
        divergence = Divergence(run, poller.attendance)
        if not run.complete or (reporter.behind and scorer.needs_devices):
            yield from training.gather(poller)
        while True:
            if reporter.behind:
                scorer.patience.end_if_exhausted()  # So that the last round is evaluated.
                if scorer.due(run.round):
                    with poller.polls.itemising() as traffic:
                        yield from evaluating.evaluate(poller, scorer, reporter)
                    poller.pace.note_evaluation(traffic.values())
                reporter.report()
                divergence.after_round()
                yield Turn("reported", Poll("train", run.round))
            if scorer.due(run.round):
                scorer.patience.end_if_exhausted()
            if run.complete:
                break
            yield from training.train(poller, scorer, divergence)
        yield from self._settle(math.inf)
        divergence.before_finishing()
        yield from finishing.finish(poller)
