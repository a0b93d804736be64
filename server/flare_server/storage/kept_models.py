"""The models that a run folder keeps: the best, the latest, and a few from earlier."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from flare_common.errors import FlareError
from flare_common.storage.files import replacing

if TYPE_CHECKING:
    from torch import Tensor

MOST_KEPT = 6


class KeptModels:
    def __init__(self, run: Path) -> None:
        self._run = run

    def path(self, round: int) -> Path:
        return self._run / "models" / f"round-{round}.safetensors"

    def rounds(self) -> list[int]:
        paths = self.path(0).parent.glob("round-*.safetensors")
        return sorted(int(n) for p in paths if (n := p.stem.removeprefix("round-")).isdecimal())

    def best(self) -> int | None:
        """By accuracy, or else by loss. Among equals, the latest."""
        return max(self.rounds(), key=lambda round: (self._merit(round), round), default=None)

    def newest(self, names: Sequence[str]) -> "tuple[int, dict[str, Tensor]] | None":
        """Some tensors of the newest model that can be read, and its round."""
        for round in reversed(self.rounds()):
            with suppress(SafetensorError), safe_open(self.path(round), "pt") as file:
                return round, {name: file.get_tensor(name) for name in names}
            self.path(round).replace(self.path(round).with_suffix(".damaged"))
        return None

    def thin(self) -> None:
        """Drop models so that the gaps between those left grow with their age."""
        while len(rounds := self.rounds()) > MOST_KEPT:
            best = self.best()
            gaps = {
                round: (after - before) / (rounds[-1] - round)
                for before, round, after in zip([0, *rounds], rounds, rounds[1:], strict=False)
                if round != best
            }
            self.path(min(gaps, key=gaps.__getitem__)).unlink()

    def publish(self, choice: str) -> int:
        return self.copy(choice, self._run / "model.safetensors")

    def copy(self, choice: str, destination: Path) -> int:
        """Copy the `best` model, the `latest` or one round's. Returns its round."""
        rounds, choice = self.rounds(), choice.strip().lower()
        if not rounds:
            raise FlareError(
                f"{self._run} holds no model. Check --run, or wait for the run's first evaluation."
            )
        named = {"latest": rounds[-1]} | {str(round): round for round in rounds}
        if (chosen := self.best() if choice == "best" else named.get(choice)) is None:
            raise FlareError(f"No model '{choice}' is kept. Choose from: best, {', '.join(named)}.")
        if destination.is_dir():
            raise FlareError(f"{destination} is a folder. Name the file to write.")
        with replacing(destination) as draft:
            shutil.copyfile(self.path(chosen), draft)
        return chosen

    def _merit(self, round: int) -> tuple[int, float]:
        try:
            with safe_open(self.path(round), "numpy") as file:
                metrics: Mapping[str, float | None] = json.loads(file.metadata()["metrics"])
        except (SafetensorError, FileNotFoundError):
            return (-2, 0)
        if metrics.get("loss", 0) is None:
            return (-1, 0)
        if (accuracy := metrics.get("accuracy")) is not None:
            return (2, accuracy)
        return (0, 0) if (loss := metrics.get("loss")) is None else (1, -loss)
