"""The device's record of every noisy sum that it has drawn, in all runs."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pydantic import NonNegativeInt

from flare_common.console.config import Frozen
from flare_common.errors import FlareError
from flare_common.privacy.accounting import Mechanism
from flare_common.storage.files import replacing

FORMAT = 1


class _Stored(Frozen):
    format: int
    runs: dict[str, dict[int, NonNegativeInt]]


class Ledger:
    """Counts by run and mechanism. They only ever rise, and are on disk before they are used."""

    def __init__(self, path: Path | None, run: bytes) -> None:
        """Without a path, it lasts only as part of the state that a simulation saves."""
        self._path, self._run = path, run.hex()
        self._runs = _read(path) if path else {}

    @property
    def draws(self) -> dict[int, int]:
        """This run's."""
        return dict(self._runs.get(self._run, {}))

    @property
    def all_draws(self) -> dict[int, int]:
        return sum(map(Counter, self._runs.values()), Counter[int]())

    def charge(self, mechanism: Mechanism, count: int) -> None:
        self.raise_to({mechanism.key: self.draws.get(mechanism.key, 0) + count})

    def raise_to(self, draws: Mapping[int, int]) -> None:
        """Take in another record of this run, which knows more if the ledger is from a backup."""
        known = self.draws
        higher = {Mechanism.of(key).key: n for key, n in draws.items() if n > known.get(key, 0)}
        if not higher:
            return
        runs = self._runs | {self._run: known | higher}
        if self._path:
            with replacing(self._path, 0o600) as draft:
                draft.write_text(_Stored(format=FORMAT, runs=runs).model_dump_json())
        self._runs = runs


def _read(path: Path) -> dict[str, dict[int, int]]:
    try:
        stored = _Stored.model_validate_json(path.read_bytes())
        if stored.format > FORMAT:
            raise FlareError(f"{path} was written by a later flare-fl. Upgrade to open it.")
        return {
            run: {Mechanism.of(key).key: count for key, count in draws.items()}
            for run, draws in stored.runs.items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise FlareError(
            f"{path} is damaged, so this device cannot tell what privacy it has spent. Restore "
            "it. If you delete it, --max-epsilon forgets all earlier runs."
        ) from error
