"""At boot, the disk that holds the data may come up after the service that reads it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flare_common.errors import TransientError

_ADVICE = "Correct the path, or start again once its disk is mounted."


def require_data(data: Path | None) -> None:
    """A slip and a late disk look alike, so a person is told at once and a service retries."""
    if data is not None and not os.access(data, os.F_OK):
        raise TransientError(f"--data {data} does not exist. {_ADVICE}")


@contextmanager
def reading_data(data: Path | None) -> Iterator[None]:
    """Takes a failure to read an empty `data`, which may be a bare mount point, as passing."""
    require_data(data)
    bare = data is not None and data.is_dir() and not any(data.glob("[!.]*"))
    try:
        yield
    except Exception as error:
        if bare and (isinstance(error, OSError) or str(data) in str(error)):
            raise TransientError(f"--data {data} is empty ({error}). {_ADVICE}") from error
        raise
