"""Which files and installed modules a task needs, found by reading it and never running it."""

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from flare_common.errors import FlareError
from flare_common.packs.archive import MOST_UNPACKED_BYTES, check_unpacked_size


def gather(task: Path, included: Iterable[Path] = ()) -> tuple[dict[str, bytes], list[str]]:
    """The files by their path in the pack, and the other modules that they always import."""
    if task.suffix != ".py":
        raise FlareError(f"{task} is not a task file. Name one that ends in .py.")
    root, files, needed, size = task.resolve().parent, dict[str, bytes](), set[str](), 0
    # A file is "certain" when importing the task is sure to import it.
    waiting = [(root / task.resolve().name, True), *((f, False) for f in _within(root, included))]
    seen = set(waiting)
    while waiting:
        path, certain = waiting.pop()
        if (name := path.relative_to(root).as_posix()) not in files:
            files[name] = _read(path, MOST_UNPACKED_BYTES - size)
            check_unpacked_size(len(files), size := size + len(files[name]))
        if path.suffix != ".py":
            continue
        for module, always in _imports(_parse(files[name], path), name.split("/")[:-1]):
            found = {(file, certain and always) for file in _files_of(root, module)}
            waiting += found - seen
            seen |= found
            if certain and always:
                needed.add(module[0])
    beside = {name.removesuffix(".py").partition("/")[0] for name in files}
    return files, sorted(needed - beside - sys.stdlib_module_names)


def _within(root: Path, included: Iterable[Path]) -> Iterator[Path]:
    for given in included:
        path = given.resolve()
        if not path.is_relative_to(root):
            raise FlareError(f"{given} is outside the task's folder, {root}. Move it there.")
        if not path.is_dir():
            yield path
        for file in path.rglob("*"):
            parts = file.relative_to(path).parts
            if file.is_file() and not any(p.startswith((".", "__pycache__")) for p in parts):
                yield file


def _read(path: Path, room: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(room + 1)
    except OSError as error:
        raise FlareError(f"Cannot read {path}: {error.strerror}.") from error


def _parse(source: bytes, path: Path) -> ast.Module:
    try:
        return ast.parse(source, path.name)
    except (SyntaxError, ValueError) as error:
        raise FlareError(f"{path} is not valid Python: {error}.") from error


def _imports(tree: ast.Module, package: list[str]) -> Iterator[tuple[list[str], bool]]:
    """Each name that may be a module, in parts, and whether it is imported unconditionally."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from (([*base, alias.name], node in tree.body) for alias in node.names)


def _files_of(root: Path, module: list[str]) -> Iterator[Path]:
    for depth in range(1, len(module) + 1):
        stem = root.joinpath(*module[:depth])
        yield from (f for f in (stem / "__init__.py", Path(f"{stem}.py")) if f.is_file())
