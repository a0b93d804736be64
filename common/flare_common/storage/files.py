"""Files that survive a power cut, and folders that one process owns."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from flare_common.errors import FlareError, TransientError


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[Path]:
    """Yield a draft to write. `path` then holds either all of it or what it held before."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        make_folder(path.parent)
        draft.unlink(missing_ok=True)
        draft.touch(mode)
        yield draft
        draft.chmod(mode)  # A writer may have put its own file in the draft's place.
        flush(draft)
        draft.replace(path)
        flush(path.parent)
    except OSError as error:
        raise TransientError(f"Cannot write {path}: {error}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """Make a folder and its parents, so that a power cut cannot take them back."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(mode, parents=True, exist_ok=True)
    for path in new:
        flush(path.parent)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder, and flushes only what is open for writing.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def owning(folder: Path, wait: float = 0) -> Iterator[Path]:
    """Create `folder` and keep other processes out of it."""
    lock = FileLock(folder / "lock", timeout=wait)
    try:
        make_folder(folder)
        lock.acquire()
    except Timeout:
        raise FlareError(
            f"Another process is using {folder}. Stop it, or give this one its own folder."
        ) from None
    except OSError as error:
        raise FlareError(f"Cannot use the folder {folder}: {error.strerror}.") from error
    try:
        yield folder
    finally:
        lock.release()
