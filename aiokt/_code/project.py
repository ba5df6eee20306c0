"""Where a project begins and ends: its root, and what is installed rather than its own."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INTERPRETER_PATHS = (
    _STANDARD_LIBRARY,
    os.path.realpath(_STANDARD_LIBRARY),
    os.path.join(os.path.dirname(_STANDARD_LIBRARY), "python{}{}.zip".format(*sys.version_info)),
)


def find_root(start: Path) -> Path | None:
    """The nearest directory with a project marker, from `start` upward."""
    for directory in (start, *start.parents):
        if is_shared(directory):
            return None
        if any(os.path.exists(directory / marker) for marker in _MARKERS):
            return directory
    return None


def is_shared(directory: Path) -> bool:
    """Home, the temporary directory and all above them hold far more than one project."""
    places = (os.path.expanduser("~"), tempfile.gettempdir())
    return any(is_within(os.path.realpath(place), str(directory)) for place in places)


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def is_installed(path: str) -> bool:
    """Whether a path belongs to the interpreter or a library, which the other side has for itself."""
    return (
        "/site-packages/" in f"{path}/"
        or "/dist-packages/" in f"{path}/"
        or any(is_within(path, place) for place in _INTERPRETER_PATHS)
    )


def relative_to_project(path: str, root: Path) -> str | None:
    """An import path as a snapshot of `root` has it, or None if no snapshot can stand in for it."""
    real = os.path.realpath(path)
    environment = os.path.realpath(sys.prefix)
    if is_installed(real) or (is_within(real, environment) and not is_within(str(root), environment)):
        return None
    # A link that leads out of the root is followed, so its files are in the snapshot too.
    inside = next((each for each in (real, os.path.abspath(path)) if is_within(each, str(root))), None)
    return os.path.relpath(inside, root) if inside else None


def namespace_of(module: object) -> dict[str, Any]:
    """A module's variables, without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def own_modules() -> Iterator[tuple[str, str, ModuleType]]:
    """The name, file and object of each loaded module that is not installed, as their imports ended."""
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] not in sys.stdlib_module_names:
            file = namespace_of(module).get("__file__")
            if isinstance(file, str) and not is_installed(file) and os.path.isabs(file):
                yield name, file, module


def import_root(name: str, file: str) -> str | None:
    """The directory from which `import name` finds `file`, or None if it was loaded some other way."""
    directory, _, filename = file.rpartition("/")
    stem = filename.partition(".")[0]
    location = directory if stem == "__init__" else f"{directory}/{stem}"
    tail = "/" + name.replace(".", "/")
    return (location.removesuffix(tail) or "/") if location.endswith(tail) else None


def import_paths(root: Path, first: Path) -> list[str]:
    """Where imports look inside the project, relative to its root."""
    # An editable install may put a package within reach by an import hook, with no entry in sys.path.
    hooked = (import_root(name, file) for name, file, _ in own_modules() if "." not in name)
    places = dict.fromkeys([*map(str, sys.path), str(first), *filter(None, hooked), str(root)])
    return list(dict.fromkeys(filter(None, (relative_to_project(place, root) for place in places))))


def modules_loaded_from(root: Path) -> Iterator[str]:
    for name, file, _ in own_modules():
        if (place := import_root(name, file)) and relative_to_project(place, root):
            yield name
