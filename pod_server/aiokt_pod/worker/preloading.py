"""Importing libraries ahead of an assignment, and telling whether they are still right for it."""

import contextlib
import importlib
import importlib.machinery
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from aiokt_pod.worker.assignment import Assignment, Preload
from aiokt_pod.worker.starting import describe

_IMPORTABLE = ("", ".py", ".pyc", ".so", ".pth", ".dist-info", ".egg-info", ".egg-link", ".egg")


class Unfit(Exception):
    """Says why the assignment needs a worker that has imported nothing."""


class Preloaded:
    def __init__(self, preload: Preload, own_path: list[str]) -> None:
        """No project is on the path, so none of its modules can be among them."""
        os.environ.clear()
        os.environ.update(preload.env)
        time.tzset()
        libraries = own_path if preload.library_path is None else preload.library_path
        sys.path[:] = path = [*preload.image_path, *libraries, *filter(None, [preload.runtime])]
        importlib.invalidate_caches()
        before, began = set(sys.modules), time.time_ns()
        self._listings = {directory: _importable_in(directory) for directory in path}
        self._stamps = {archive: _stamp(archive) for archive in filter(os.path.isfile, path)}
        self.failure = next(filter(None, map(_import, preload.modules)), None)
        self.env = {name: value for name, value in os.environ.items() if preload.env.get(name) != value}
        self.path = [entry for entry in sys.path if entry not in path]
        added = {name: module for name, module in list(sys.modules.items()) if name not in before}
        self._names = {name.partition(".")[0] for name in added}
        for module in added.values():
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                file = object.__getattribute__(module, "__dict__")["__file__"]
                stamp = _stamp(file)
                self._stamps[file] = None if stamp and stamp[1] >= began else stamp  # changed as it was read

    def check(self, assignment: Assignment) -> None:
        self.check_for_namesakes(assignment.project_path)
        changed = [file for file, stamp in self._stamps.items() if _stamp(file) != stamp]
        changed += [each for each, listing in self._listings.items() if _importable_in(each) != listing]
        if changed:
            raise Unfit(f"{changed[0]} has changed since")

    def check_for_namesakes(self, path: Iterable[str]) -> None:
        for directory in filter(os.path.isdir, path):
            if directory not in (*self._listings, *self.path):
                for name in self._names.intersection(
                    each.partition(".")[0] for each in os.listdir(directory)
                ):
                    if (spec := importlib.machinery.PathFinder.find_spec(name, [directory])) and spec.origin:
                        raise Unfit(f"the project has a module {name} of its own")

    @contextlib.contextmanager
    def guarding_environment(self, assignment: Assignment) -> Iterator[None]:
        """A variable that the project sets as it is imported may be meant for a library to read."""
        put, names = os.putenv, []

        def noting(name: Any, value: Any) -> None:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            is_own = frame.f_code.co_filename.startswith(assignment.project_path)
            is_new = os.environ.get(os.fsdecode(name)) != os.fsdecode(value)
            if is_new and (is_own or frame.f_globals.get("__package__") == "dotenv"):
                names.append(os.fsdecode(name))
            put(name, value)

        os.putenv = noting
        try:
            yield
        finally:
            os.putenv = put
            if names:  # also if the import failed, which may be for this reason
                raise Unfit(
                    f"the project sets {names[0]} as it is imported; give it in Compute(env_vars=...)"
                )


def _import(name: str) -> str | None:
    """Gives why this process is of no use, if so."""
    try:
        importlib.import_module(name)
    except BaseException as error:
        return f"importing {name} raised {describe(error)}"
    return f"importing {name} starts CUDA; take it off the list" if _has_started_cuda() else None


def _has_started_cuda() -> bool:
    if (cuda := sys.modules.get("torch.cuda")) is not None and cuda.is_initialized():
        return True
    with contextlib.suppress(OSError):
        return any("/dev/nvidia-uvm" in os.path.realpath(each) for each in os.scandir("/proc/self/fd"))
    return False


def _importable_in(directory: str) -> set[str]:
    """Not the directory's date, which every log, cache and editor's swap file changes."""
    try:
        names = os.listdir(directory)
    except OSError:
        return set()
    return {
        n for n in names if os.path.splitext(n)[1] in _IMPORTABLE and not n.startswith((".", "__pycache__"))
    }


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
