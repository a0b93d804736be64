"""The models that a run folder keeps: the best, the latest, and a few from earlier."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flare_common.errors import DamagedFileError
from flare_common.storage.files import set_aside
from flare_server.storage.base_model import PUBLISHED, Base, MissingBaseError
from flare_server.storage.journal import Journal
from flare_server.storage.model_file import ModelFile, write_model, write_whole
from flare_server.storage.ranking import Ranking, Scored, broken

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

MOST_KEPT = 6


class KeptModels:
    """Each leaves the frozen tensors to the base. The server sets aside any that is damaged."""

    def __init__(self, run: Path, criteria: Sequence[str] = ()) -> None:
        self.base = Base(run)
        self.published = run / PUBLISHED
        self._criteria = criteria
        self._sound: dict[int, tuple[tuple[int, ...], Scored]] = {}
        """Those written or read whole here, and how their files then stood."""

    def path(self, round: int) -> Path:
        return self.base.path.with_name(f"round-{round}.safetensors")

    def rounds(self) -> list[int]:
        paths = self.path(0).parent.glob("round-*.safetensors")
        return sorted(int(n) for p in paths if (n := p.stem.removeprefix("round-")).isdecimal())

    def keep(self, round: int, tensors: "Mapping[str, Tensor]", metadata: dict[str, str]) -> None:
        own = {name: tensor for name, tensor in tensors.items() if name not in self.base.tensors}
        self.base.write()
        metadata = metadata | {"round": str(round), "ranked_by": json.dumps(self._criteria)}
        write_model(self.path(round), own, metadata, self.base.checksums)
        self._sound[round] = self._stamp(round), scored_in(metadata, round)
        if len(self.rounds()) > MOST_KEPT:
            self._thin()

    def ranking(self) -> Ranking:
        return Ranking(self._scored(), self._criteria)

    def newest(self, buffers: "Mapping[str, Tensor]") -> "tuple[int, dict[str, Tensor]] | None":
        """The newest sound model's round, and its values of these tensors."""
        for round in reversed(self.rounds()):
            if self._check(round, again=True):
                read = {name: tensor.cpu().clone() for name, tensor in buffers.items()}
                with ModelFile(self.path(round)) as file:
                    for name, tensor in read.items():
                        file.read_into(name, tensor)
                return round, read
        return None

    def publish(self, *, best: bool = False) -> Scored | None:
        """Write the latest sound model whole, or the best. If none ranks, the last good one."""
        while rounds := self.rounds():
            if best:
                good = [scored.round for scored in self._scored() if not broken(scored)]
                rounds = [first.round] if (first := self.ranking().best) else good or self.rounds()
            try:
                return self._publish(rounds[-1]) if rounds else None
            except DamagedFileError as error:
                _set_aside(self.path(rounds[-1]), error)
        return None

    def set_aside_strays(self, journal: Journal, spared: Path | None = None) -> None:
        """Those of another run, or of rounds that a restored journal does not have."""
        for path in (*map(self.path, self.rounds()), self.published):
            if not path.is_file() or (spared and path.resolve() == spared.resolve()):
                continue
            try:
                with ModelFile(path) as file:
                    stray = not belongs(file.metadata, journal)
            except DamagedFileError as error:
                _set_aside(path, error)
                continue
            if stray:
                self.base.write(anew=path == self.published)  # That may hold its only copy.
                set_aside(path)
        self.base.write()

    def _publish(self, round: int) -> Scored:
        with ModelFile(self.path(round)) as model:
            write = partial(write_whole, self.published, model)
            try:
                self.base.use(model.base, write)
            except MissingBaseError:
                self.base.write(anew=True)
                self.base.use(model.base, write)
        if model.base:
            self.base.published()
        return scored_in(model.metadata, round)

    def _thin(self) -> None:
        """Drop models so that the gaps between those left grow with their age."""
        ranking = self.ranking()
        spared = {scored.round for scored in (ranking.best, ranking.widest) if scored}
        while len(rounds := self.rounds()) > MOST_KEPT:
            gaps = {
                round: (after - before) / (rounds[-1] - round)
                for before, round, after in zip([0, *rounds], rounds, rounds[1:], strict=False)
                if round not in spared
            }
            self.path(dropped := min(gaps, key=gaps.__getitem__)).unlink()
            del self._sound[dropped]

    def _scored(self) -> list[Scored]:
        return [self._sound[round][1] for round in self.rounds() if self._check(round)]

    def _check(self, round: int, *, again: bool = False) -> bool:
        stamp = self._stamp(round)
        if again or self._sound.get(round, (None,))[0] != stamp:
            try:
                with ModelFile(self.path(round)) as file:
                    file.check()
                    self._sound[round] = stamp, scored_in(file.metadata, round)
            except DamagedFileError as error:
                _set_aside(self.path(round), error)
                return False
        return True

    def _stamp(self, round: int) -> tuple[int, ...]:
        stat = self.path(round).stat()
        return stat.st_ino, stat.st_size, stat.st_ctime_ns


def scored_in(metadata: Mapping[str, str], round: int) -> Scored:
    with suppress(ValueError):  # A file with no checksums may be garbled here too.
        return Scored(round, *(json.loads(metadata.get(k, "{}")) for k in ("metrics", "coverage")))
    return Scored(round, {}, {})


def belongs(metadata: Mapping[str, str], journal: Journal) -> bool:
    """Whether a model is of the journal's run, and of no round that a backup has taken back."""
    round = metadata.get("round", "")
    if metadata.get("run") != journal.facts.run or not round.isdecimal():
        return False
    recorded = journal.round(int(round))
    if recorded and recorded.digest and metadata.get("digest", recorded.digest) != recorded.digest:
        return False
    return int(round) <= journal.last_round()


def _set_aside(path: Path, damage: DamagedFileError) -> None:
    log.warning("%s", damage)
    set_aside(path)
