"""Taking on an assignment's environment, and importing its target."""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from aiokt._context import place
from aiokt.wire.hooks import MAIN_ALIAS
from aiokt_pod.worker.assignment import Assignment

_IMPORTING = "AIOKT_IMPORTING"
_OUR_LIBRARIES = ("msgpack", "uvloop")
_FOR_CHILDREN = str(Path(__file__).with_name("spawned"))


def move_in(assignment: Assignment, own_path: list[str]) -> None:
    os.environ.clear()
    os.environ.update(assignment.env)
    os.environ.pop(_IMPORTING, None)
    os.environ["PWD"] = assignment.directory
    os.chdir(assignment.directory)
    time.tzset()
    libraries = own_path if assignment.library_path is None else assignment.library_path
    runtime = [assignment.runtime] if assignment.runtime else []
    sys.path[:] = dict.fromkeys([*assignment.project_path, *libraries, *runtime, _FOR_CHILDREN])
    sys.argv[:] = [assignment.target.script or assignment.target.name]
    sys.modules["__main__"] = ModuleType("__main__")  # else multiprocessing's children would run boot.py
    importlib.invalidate_caches()
    for library in _OUR_LIBRARIES:
        # We keep the one that we have imported, and the user gets theirs.
        if (
            spec := importlib.machinery.PathFinder.find_spec(library, assignment.project_path)
        ) and spec.origin:
            for name in [name for name in sys.modules if name.partition(".")[0] == library]:
                del sys.modules[name]
    place.service, place.replica, place.revision = assignment.service, assignment.replica, assignment.revision
    place.rank, place.world_size = assignment.rank or 0, assignment.world_size


def import_target(assignment: Assignment) -> Any:
    """The user's function, class or ASGI app. None for a command."""
    if assignment.target.kind == "app":
        return None
    os.environ[_IMPORTING] = "1"
    try:
        return _find(assignment)
    finally:
        os.environ.pop(_IMPORTING, None)


def _find(assignment: Assignment) -> Any:
    target = assignment.target
    if assignment.pickled:
        from aiokt.wire.codecs.targets import load_target

        return _unwrap(load_target(Path(assignment.pickled).read_bytes()))
    if assignment.script:
        module = _run_script(assignment.script, target.module)
    else:
        module = importlib.import_module(target.module or "")
    names = (target.qualname or target.name).split(".")
    return functools.reduce(lambda holder, name: _unwrap(getattr(holder, name)), names, module)


def _unwrap(found: Any) -> Any:
    return found if isinstance(found, type) else getattr(found, "__aiokt_target__", found)


def _run_script(path: str, real_name: str | None) -> ModuleType:
    """Run a script as Python would, but under a name that its `__main__` guard does not match."""
    module = ModuleType(MAIN_ALIAS)
    module.__file__ = path
    module.__loader__ = loader = importlib.machinery.SourceFileLoader(MAIN_ALIAS, path)
    if real_name:  # it ran with -m, and may use relative imports
        module.__spec__ = importlib.util.spec_from_file_location(real_name, path)
        if package := real_name.rpartition(".")[0]:
            module.__package__ = package
            importlib.import_module(package)
    sys.modules[MAIN_ALIAS] = sys.modules["__main__"] = module
    loader.exec_module(module)
    return module
