"""Giving modules that the client loaded from a path the names that they have there."""

import importlib.util
import json
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from aiokt.wire.hooks import MODULES_FILE


class _FileFinder:
    """Comes first, since a folder called `test` or `code` loses to the standard library."""

    def __init__(self, files: dict[str, Path]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None


class _ParentFinder:
    """Comes last, for the packages that such a name implies and no folder supplies."""

    def __init__(self, names: Iterable[str]) -> None:
        self._parents = {name.rsplit(".", up)[0] for name in names for up in range(1, name.count(".") + 1)}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, None, is_package=True) if name in self._parents else None


def without_ours(finders: Iterable[object]) -> list[object]:
    return [finder for finder in finders if not isinstance(finder, _FileFinder | _ParentFinder)]


def load_by_path(project_path: Iterable[str]) -> ModuleType | None:
    """Make the project's listed modules importable, and give the target's if it is one of them."""
    listing = next((file for place in project_path if (file := Path(place, MODULES_FILE)).is_file()), None)
    if listing is None:
        return None
    listed = json.loads(listing.read_bytes())
    finder = _FileFinder({name: listing.parent / path for name, path in listed["modules"].items()})
    sys.meta_path[:] = [finder, *sys.meta_path, _ParentFinder(listed["modules"])]
    # Not through `import`, which refuses a name whose parent is a module but no package.
    spec = finder.find_spec(listed["target"])
    if spec is None or spec.loader is None:
        return None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
