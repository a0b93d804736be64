"""Early stopping: ending a run whose figure has not improved for `patience` evaluations."""

import logging

from flare_common.learning.figures import FROM_DEVICES
from flare_server.storage.metrics_file import MetricsFile, Record
from flare_server.storage.ranking import Ranking, Scored, check_criterion
from flare_server.storage.run import Run
from flare_server.wording import count_of

log = logging.getLogger(__name__)


class Patience:
    """Follows a run's evaluations, those before it was resumed among them."""

    def __init__(self, run: Run, both_sides: bool) -> None:
        """With `both_sides`, the server and the devices each give figures."""
        self._run, self._both_sides = run, both_sides
        self._scored: dict[int, Scored] = {}
        self._named_rightly = not (run.settings.best or run.settings.patience)
        self.exhausted = False
        if not self._named_rightly:
            # After a power cut, the newest lines may be in the journal alone.
            for record in (*MetricsFile(run.folder).records(), *run.journal.records()):
                if record["round"] <= run.round:  # A backup may have taken later ones back.
                    self._add(record)
            self._judge()

    def note(self, record: Record) -> None:
        """Take in an evaluated round. Until `best` has been reported once, it may be a slip."""
        if self._run.settings.patience or not self._named_rightly:
            self._add(record)
            self._judge()
        # A side that has failed or is away says nothing about its figures' names.
        sides = {name.startswith(FROM_DEVICES) for name in record["metrics"]}
        if not self._named_rightly and len(sides) > self._both_sides:
            check_criterion(self._run.settings.best, record["metrics"])

    def end_if_exhausted(self) -> None:
        run = self._run
        if not self.exhausted or run.complete:
            return
        evaluations = count_of(run.settings.patience or 0, "evaluation")
        log.info("Round %d is the last: %s brought no better model.", run.round, evaluations)
        run.journal.facts.out_of_patience = True
        run.end()
        run.save()

    def _add(self, record: Record) -> None:
        if record.get("metrics"):
            round = record["round"]
            self._scored[round] = Scored(round, record["metrics"], record.get("coverage", {}))

    def _judge(self) -> None:
        settings, scored = self._run.settings, [self._scored[r] for r in sorted(self._scored)]
        ranking = Ranking(scored, self._run.journal.facts.ranked_by)
        self._named_rightly |= bool(ranking.name)
        self.exhausted |= bool(settings.patience and ranking.since_a_gain >= settings.patience)
