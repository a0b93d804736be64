"""Publishing each round's record, once evaluation has added to it."""

from collections.abc import Callable

from flare_server.storage.metrics_file import MetricsFile, Record
from flare_server.storage.run import Run


class Reporter:
    """Keeps metrics.jsonl level with the journal, which may then forget what it holds."""

    def __init__(self, run: Run, evaluation_due: bool, on_round: Callable[[Record], None]) -> None:
        self._run = run
        self._on_round = on_round
        self._file = MetricsFile(run.folder)
        facts = run.journal.facts
        # A line that is out must not change just because new settings would have evaluated it.
        due = evaluation_due and (run.complete or not facts.changed)
        unevaluated = run.round > 0 and due and "metrics" not in run.record
        # The final model is made by evaluating it.
        unmade = run.complete and run.round not in run.kept.rounds()
        self._through = run.round - (unevaluated or unmade)
        records = [record for record in run.journal.records() if record["round"] <= self._through]
        self._file.rewrite(min(facts.forgotten, self._through), records)

    @property
    def behind(self) -> bool:
        return self._through < self._run.round

    def amend(self, record: Record) -> None:
        """Publish what a slow evaluation has added, if the round's line is out already."""
        if record["round"] > self._through:
            return
        if record["round"] > (journal := self._run.journal).facts.forgotten:
            with journal.transaction():
                journal.put_record(record)
        self._file.amend(record)
        self._on_round(record)

    def report(self) -> None:
        run, journal = self._run, self._run.journal
        if "metrics" in run.record:
            with journal.transaction():
                journal.put_record(run.record)
        self._file.append(run.record)
        self._through = run.round
        if run.checkpoints.due:
            self._file.flush()
            run.checkpoints.save()
            journal.forget(run.checkpoints.rounds()[0], 4 * run.layout.size)
        self._on_round(run.record)
