"""Picking one of a run's kept models. Nothing here changes the folder, so the run may be live."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flare_common.errors import DamagedFileError, FlareError
from flare_server.storage.facts import Facts
from flare_server.storage.journal import Journal, journal_path, reading_journal
from flare_server.storage.kept_models import KeptModels, belongs, scored_in
from flare_server.storage.model_file import ModelFile
from flare_server.storage.ranking import USUAL, Ranking, Scored

ATTEMPTS = 5


@dataclass
class Choice:
    """The `best` of a run's models, the `latest`, or one round's."""

    run: Path
    wanted: str

    def facts(self) -> Facts:
        if not journal_path(self.run).is_file():
            raise FlareError(f"{self.run} has lost its journal. Use --format safetensors.")
        with reading_journal(journal_path(self.run)) as journal:
            return journal.facts

    def read(self, work: Callable[[ModelFile], None]) -> str:
        """Do `work` with the model's file, and return which model that was."""
        for _ in range(ATTEMPTS - 1):
            with suppress(FileNotFoundError):  # A live run has just thinned its models.
                return self._read(work)
        return self._read(work)

    def _read(self, work: Callable[[ModelFile], None]) -> str:
        kept, wanted = KeptModels(self.run), self.wanted.strip().lower()
        headers = {}
        for round in kept.rounds():
            with suppress(FileNotFoundError):
                headers[round] = self._header(kept, round)
        newest: dict[str, str] = next(filter(None, reversed(headers.values())), {})
        criteria = json.loads(newest.get("ranked_by", "[]"))
        # Exporting is the last resort of a run whose journal is lost, so it does without one.
        with suppress(FlareError, OSError), reading_journal(journal_path(self.run)) as journal:
            criteria = journal.facts.ranked_by
            headers = {r: h for r, h in headers.items() if not _stray(h, journal)}
        if not headers:
            raise FlareError(
                f"{self.run} holds no model. Check --run, or wait for the run's first evaluation."
            )
        scored = {round: scored_in(header, round) for round, header in headers.items()}
        ranking = Ranking([*scored.values()], criteria)
        named = {"latest": max(headers)} | {str(round): round for round in headers}
        others = f"Choose --round from: {', '.join(named)}."
        if wanted == "best":
            if unread := [round for round, header in headers.items() if not header]:
                raise FlareError(
                    f"{kept.path(unread[0])} is damaged, and may be the best. {others}"
                )
            if not ranking.best:
                raise FlareError(_cannot_rank([*scored.values()], criteria))
            named["best"] = ranking.best.round
        if wanted not in named:
            raise FlareError(f"No model '{wanted}' is kept. Choose from: best, {', '.join(named)}.")
        round = named[wanted]
        try:
            _from_either(kept, round, headers[round], work)
        except DamagedFileError as error:
            raise FlareError(f"{error} {others}") from error
        has_figure = scored[round].value(ranking.name) is not None
        return f"round {round}" + (
            f" ({scored[round].describe(ranking.name)})" if has_figure else ""
        )

    def _header(self, kept: KeptModels, round: int) -> dict[str, str]:
        """Empty if it cannot be read."""
        with suppress(DamagedFileError), ModelFile(kept.path(round)) as file:
            return file.metadata
        with suppress(DamagedFileError, FileNotFoundError), ModelFile(kept.published) as file:
            return file.metadata if file.metadata.get("round") == str(round) else {}
        return {}


def _stray(header: dict[str, str], journal: Journal) -> bool:
    return bool(header) and not belongs(header, journal)


def _from_either(
    kept: KeptModels, round: int, header: dict[str, str], work: Callable[[ModelFile], None]
) -> None:
    """The published model stands in for the damaged one that it was made from."""
    try:
        with ModelFile(kept.path(round)) as file:
            work(file)
    except DamagedFileError:
        with suppress(DamagedFileError, FileNotFoundError), ModelFile(kept.published) as file:
            if file.metadata == header:
                work(file)
                return
        raise


def _cannot_rank(scored: list[Scored], criteria: list[str]) -> str:
    evaluated = [s for s in scored if s.metrics]
    if not evaluated:
        return "No kept model has been evaluated, so none can be ranked. Use --round latest."
    figures = "; ".join(
        f"round {s.round}: "
        + ", ".join(
            f"{k} {'undefined' if v is None else f'{v:.4g}'}" for k, v in [*s.metrics.items()][:3]
        )
        for s in evaluated
    )
    lacking = " or ".join(name.lstrip("-") for name in criteria or USUAL)
    return (
        f"Cannot rank the models: none has a value of {lacking}. Give --round a number "
        f"({figures}), or start the run with --set best=NAME (-NAME if lower is better)."
    )
