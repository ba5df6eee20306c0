"""Taking on an assignment's environment, and importing its target."""

import functools
import importlib
import importlib.machinery
import json
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from aiokt._context import place
from aiokt.wire.hooks import PICKLED_MAIN
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.by_path import load_by_path
from aiokt_pod.worker.script import run_script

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
    sys.argv[:] = command_line(assignment)
    sys.orig_argv[1:] = sys.argv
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


def command_line(assignment: Assignment) -> list[str]:
    program = assignment.target.script or assignment.target.name
    if assignment.script and not os.path.exists(program):  # the working directory is not the project's
        program = assignment.script
    if assignment.argv is None:
        return [program]
    return [program, *json.loads(Path(assignment.argv).read_bytes())["arguments"]]


def import_target(assignment: Assignment) -> Any:
    """The user's function, class or ASGI app. None for a command or a pool."""
    if assignment.target.kind in ("app", "pool"):
        return None
    os.environ[_IMPORTING] = "1"
    try:
        return _find(assignment)
    finally:
        os.environ.pop(_IMPORTING, None)


def _find(assignment: Assignment) -> Any:
    target = assignment.target
    module = load_by_path(assignment.project_path)
    if module is None and assignment.script:
        module = run_script(assignment.script, target.module)
    if assignment.pickled:
        from aiokt.wire.codecs.targets import load_target

        if not assignment.script:
            _offer_to_children(assignment.pickled)
        return _unwrap(load_target(Path(assignment.pickled).read_bytes()))
    module = module or importlib.import_module(target.module or "")
    names = (target.qualname or target.name).split(".")
    return functools.reduce(lambda holder, name: _unwrap(getattr(holder, name)), names, module)


def _offer_to_children(pickled: str) -> None:
    """A spawned process has no script to find the target's functions and classes in."""
    os.environ["AIOKT_PICKLED_TARGET"] = pickled
    main = sys.modules["__mp_main__"] = sys.modules["__main__"]
    main.__spec__ = importlib.machinery.ModuleSpec(PICKLED_MAIN, None)


def _unwrap(found: Any) -> Any:
    return found if isinstance(found, type) else getattr(found, "__aiokt_target__", found)
