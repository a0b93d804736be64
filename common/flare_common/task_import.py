"""Importing a task's file much as `python FILE` would run it."""

import importlib.machinery
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType


def import_file(path: Path) -> ModuleType:
    """The files beside it win over installed packages, and spawned workers can import it."""
    path = path.resolve()
    folder, name = str(path.parent), path.stem
    if "." in name or _is_a_library(name):  # In front, the file would hide what it imports.
        name, hidden = f"flare_task_{name}", {}
        sys.path.append(folder)
    else:
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
        hidden = _hide_namesakes(path.parent)
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    finally:
        sys.modules.update(hidden)
        sys.modules[name] = module
    return module


def _is_a_library(name: str) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(name)
    places = Path(spec.origin).parts if spec and spec.origin else ()
    return name in sys.stdlib_module_names or bool({"site-packages", "dist-packages"} & {*places})


def _hide_namesakes(folder: Path) -> dict[str, ModuleType]:
    """Take out the modules already imported from elsewhere under the name of one in `folder`."""
    beside = {found.name for found in pkgutil.iter_modules([str(folder)])}
    clashing = {
        name
        for name in (beside & sys.modules.keys()) - sys.stdlib_module_names - {"__main__"}
        if folder not in Path(getattr(sys.modules[name], "__file__", None) or "").parents[:2]
    }
    return {n: sys.modules.pop(n) for n in [*sys.modules] if n.partition(".")[0] in clashing}
