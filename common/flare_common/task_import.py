"""Importing a task's file, so that it finds the files beside it and its workers find it."""

import ast
import importlib.util
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


def import_file(path: Path) -> ModuleType:
    """A file beside it that it imports wins over an installed package, as for `python FILE`.

    Unless that calls for it the folder is searched last, lest it hide what a library imports.
    """
    path = path.resolve()
    folder, name = path.parent, path.stem
    if "." in name or _is_a_library(name):
        name = f"flare_task_{name}"
    ours = _imported_from_beside(path) - {path.stem} | {name}
    others = [entry for entry in sys.path if entry != str(folder)]
    in_front = any(PathFinder.find_spec(module, others) for module in ours)
    sys.path[:] = [str(folder), *others] if in_front else [*others, str(folder)]
    namesakes = {
        module
        for module in ours & sys.modules.keys() - {name}
        if folder not in Path(getattr(sys.modules[module], "__file__", None) or "").parents[:2]
    }
    hidden = {n: sys.modules.pop(n) for n in [*sys.modules] if n.partition(".")[0] in namesakes}
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    finally:
        sys.modules.update(hidden)
    return module


def _is_a_library(name: str) -> bool:
    spec = PathFinder.find_spec(name)
    places = Path(spec.origin).parts if spec and spec.origin else ()
    return name in sys.stdlib_module_names or bool({"site-packages", "dist-packages"} & {*places})


def _imported_from_beside(path: Path) -> set[str]:
    """The modules in its folder that it imports, itself or through one another."""
    found, unread = set[str](), [path]
    while unread:
        for node in ast.walk(ast.parse((file := unread.pop()).read_bytes(), file)):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names = [node.module]
            for top in {name.partition(".")[0] for name in names} - found - sys.stdlib_module_names:
                places = path.with_name(f"{top}.py"), path.with_name(top) / "__init__.py"
                if files := [*filter(Path.is_file, places)]:
                    found.add(top)
                    unread += files
    return found
