"""Whether a process is working on a run. The journal cannot tell: a killed server writes nothing.

The server holds a lock, which the system drops however the process ends. It locks a new file and
only then moves it into place, so no reader can ever be in its way.
"""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from flare_common.storage.files import replacing
from flare_server.storage.journal import journal_path


@contextmanager
def marked_live(run: Path) -> Iterator[None]:
    with ExitStack() as held:
        with replacing(_marker(run)) as draft:
            fcntl.flock(held.enter_context(draft.open("wb")), fcntl.LOCK_EX)
        yield


def is_live(run: Path) -> bool:
    try:
        with _marker(run).open("rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _marker(run: Path) -> Path:
    return journal_path(run).with_name("live")
