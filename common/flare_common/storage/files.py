"""Files that survive a power cut, and folders that one process owns."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from flare_common.errors import FlareError, TransientError

log = logging.getLogger(__name__)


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


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A private folder for a writer that makes temporary files, so that `sweep` can tell them."""
    folder = path.with_name(f".{path.name}.drafts")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sweep(folder: Path) -> None:
    """Remove what kills have left of writes, in a folder that no other process writes to."""
    for path in (*folder.glob(".*.draft*"), *folder.glob(".tmp??????")):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def set_aside(path: Path) -> None:
    """Take a file out of use without destroying it."""
    log.info("Setting %s aside, as it is damaged or from rounds that were taken back.", path)
    path.replace(path.with_name(f"{path.name}.aside"))
    flush(path.parent)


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
        sweep(folder)
        yield folder
    finally:
        lock.release()
