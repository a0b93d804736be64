"""What a device's owner decides."""

import socket
from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import BeforeValidator, Field

from flare_common.console.command import MOST_THREADS
from flare_common.console.config import Frozen
from flare_common.console.units import Duration, Size


def _partition(text: object) -> tuple[int, int]:
    index, _, count = str(text).replace(" ", "").partition("/")
    if len(index + count) > 18 or not (
        index.isdecimal() and count.isdecimal() and int(index) < int(count)
    ):
        raise ValueError("write I/N with I from 0 to N − 1, such as 0/4")
    return int(index), int(count)


def _one_or_more(given: object) -> object:
    return [given] if isinstance(given, str | Path) else given


class Options(Frozen):
    """docs/reference/settings.md describes each."""

    server: str | None = None
    proxy: str | None = Field(None, repr=False)
    invite: Path | None = None
    task: str | None = None
    trust: Annotated[tuple[Path, ...], BeforeValidator(_one_or_more)] = ()
    app: str | None = None
    node_config: str | None = None
    data: Path | None = None
    state: Path | None = None
    name: str | None = None
    partition: Annotated[tuple[int, int], BeforeValidator(_partition)] = (0, 1)
    export: Path | None = None
    stay: bool = False
    insecure: bool = False
    threads: int | None = Field(None, ge=1, le=MOST_THREADS)
    processor: str | None = None
    save_every: Duration = 600.0
    allowance: Size | None = None
    only_if: str | None = None
    max_epsilon: float | None = Field(None, gt=0)

    @property
    def device_name(self) -> str:
        index, count = self.partition
        return self.name or socket.gethostname() + (f"-{index}" if count > 1 else "")

    @property
    def state_folder(self) -> Path:
        index, count = self.partition
        default = "device" if count == 1 else f"device-{index}"
        return self.state or platformdirs.user_data_path("flare-fl") / default
