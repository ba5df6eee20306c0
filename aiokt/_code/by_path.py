"""Modules that were loaded from a path, so that `import` would not find them under their names."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from aiokt._code.project import import_root, is_installed, namespace_of, relative_to_project
from aiokt.wire.hooks import MAIN_ALIAS

_SCRIPTS = ("__main__", "__mp_main__", MAIN_ALIAS)
_STANDARD = sys.stdlib_module_names | {"test"}  # an image's Python may have `test` where this one does not


def modules_by_path(root: Path, import_paths: list[str]) -> dict[str, str]:
    """The file of each one in the project, relative to its root."""
    search = [*(os.path.normpath(root / path) for path in import_paths), *map(str, sys.path)]
    found = {}
    for name, module in sys.modules.copy().items():
        namespace = namespace_of(module)
        file = namespace.get("__file__")
        if (
            isinstance(file, str)
            and namespace.get("__name__") == name
            and name not in _SCRIPTS
            and file.endswith(".py")
            and not is_installed(file := os.path.abspath(file))
            and (path := relative_to_project(file, root))
            and not _is_found(name, file, search)
        ):
            found[name] = path
    return found


def _is_found(name: str, file: str, search: list[str]) -> bool:
    top, dot, _ = name.partition(".")
    if (place := import_root(name, file)) is None or (dot and top in _STANDARD):
        return False
    spec = PathFinder.find_spec(top, search)
    first = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return os.path.realpath(place) in {os.path.realpath(os.path.dirname(each)) for each in first}
