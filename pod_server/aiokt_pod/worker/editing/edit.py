"""One edit: the project is imported anew beside the old modules, checked, and later put in their place."""

import asyncio
import contextlib
import functools
import importlib
import linecache
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from aiokt._context import place
from aiokt.wire.errors import StartupError
from aiokt_pod.worker import by_path
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.editing import project
from aiokt_pod.worker.editing.construction import Construction, words_of
from aiokt_pod.worker.editing.kept_variables import KeptVariables
from aiokt_pod.worker.editing.migration import Migration
from aiokt_pod.worker.editing.project import CannotKeep
from aiokt_pod.worker.editing.successors import Successors
from aiokt_pod.worker.importing import command_line, import_target
from aiokt_pod.worker.starting import step

_LOADED_MODELS = "_models_of_"  # how the attribute of a `@multiplexed` method begins


@dataclass
class _Version:
    """What imports go by."""

    modules: dict[str, ModuleType]
    path: list[str]
    finders: list[Any]
    argv: list[str]
    directory: str
    revision: int | None

    @classmethod
    def present(cls) -> "_Version":
        return cls(project.loaded(), sys.path[:], sys.meta_path[:], sys.argv[:], os.getcwd(), place.revision)

    def install(self) -> None:
        for name in project.loaded().keys() - self.modules.keys():
            del sys.modules[name]
        sys.modules.update(self.modules)
        sys.path[:], sys.meta_path[:], sys.argv[:] = self.path, self.finders, self.argv
        os.chdir(self.directory)
        place.revision = self.revision
        project.forget_finders()


class Edit:
    """Making one raises StartupError if the new code is broken, or CannotKeep. It changes nothing.

    Both that and `commit` hold the loop, so that no call begins between two versions.
    """

    def __init__(self, instance: object, old: Assignment, new: Assignment, changed_files: list[str]) -> None:
        self.assignment = new
        self._instance = instance
        self._before = _Version.present()
        try:
            self.target, self._after = self._import(old, new)
        except StartupError as error:
            if "SyntaxError" not in str(error):
                self._check_it_can_be_imported_twice(old)
            raise
        successors = Successors(self._before.modules, self._after.modules)
        migration, _ = self._plan(successors)
        if successors.of(type(instance)) is not self.target:
            raise CannotKeep(f"the instance is a {type(instance).__qualname__}, which is not the new class")
        self._compare_construction(migration, changed_files)

    def commit(self) -> None:
        """Calls have run since the check, so this too may raise CannotKeep."""
        self._before = _Version.present()
        successors = Successors(self._before.modules, self._after.modules)
        migration, variables = self._plan(successors)
        frames = [frame for frame in _running_frames() if successors.namespace_for(frame.f_globals)]
        for frame in frames:
            with contextlib.suppress(CannotKeep):  # they are that call's own, and end with it
                migration.include(list(frame.f_locals.values()))
        self._after.install()
        migration.apply()
        variables.carry_over()
        for frame in frames:
            _bring_along(frame, successors)
        for file in list(filter(project.is_own, linecache.cache)):
            del linecache.cache[file]

    def _import(self, old: Assignment, new: Assignment) -> tuple[Any, _Version]:
        before = self._before
        path = [*new.project_path, *(entry for entry in before.path if entry not in old.project_path)]
        path = [entry for entry in path if entry in new.project_path or not project.is_own(entry)]
        finders = by_path.without_ours(before.finders)
        try:
            _Version({}, path, finders, command_line(new), new.directory, new.revision).install()
            sys.modules.setdefault("__main__", ModuleType("__main__"))
            with step(f"Importing {new.target.script or new.target.module}", new):
                target = import_target(new)
                for name in before.modules:  # those that were imported later, by a function
                    _import_if_there(name)
            after = _Version.present()
            project.note(*after.modules.values())
            after.directory = before.directory
            return target, after
        finally:
            before.install()

    def _check_it_can_be_imported_twice(self, old: Assignment) -> None:
        try:
            self._import(old, old)
        except StartupError as error:
            raise CannotKeep(f"the project cannot be imported twice in one process. {error}") from None

    def _plan(self, successors: Successors) -> tuple[Migration, KeptVariables]:
        migration = Migration(successors)
        migration.include([self._instance])
        return migration, KeptVariables(self._before.modules, self._after.modules, migration, successors)

    def _compare_construction(self, migration: Migration, changed_files: list[str]) -> None:
        # An attribute that is named after a method is what that gave: a cached property's, or a loader's.
        names = migration.attributes
        loaders = {name.rpartition(".")[2] for name in map(str, names) if name.startswith(_LOADED_MODELS)}
        cached = {
            name
            for cls in migration.classes
            for name in names
            if isinstance(getattr(cls, str(name), None), functools.cached_property)
        }
        old = Construction(migration.classes, loaders | cached, self._before.modules.values())
        try:
            self._after.install()
            new = Construction(migration.classes.values(), loaders | cached, self._after.modules.values())
        finally:
            self._before.install()
        if different := [
            name for name in old.parts | new.parts if old.parts.get(name) != new.parts.get(name)
        ]:
            raise CannotKeep(f"a constructor, or what it uses, has changed: {', '.join(different[:3])}")
        if (init_args := self.assignment.init_args) is not None:
            with Path(init_args).open("rb") as packed:
                new.words |= words_of(packed.read(65536).decode("ascii", "replace"))
        for file in changed_files:
            if file.endswith((".so", ".pyd")) or (not file.endswith(".py") and words_of(file) & new.words):
                raise CannotKeep(f"{file} has changed, which a constructor may have read")


def _import_if_there(name: str) -> None:
    try:
        if name not in sys.modules:
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise


def _running_frames() -> Iterator[FrameType]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            yield frame
            frame = frame.f_back
    for task in asyncio.all_tasks():
        awaited: Any = task.get_coro()
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            yield frame
            awaited = awaited.cr_await


def _bring_along(frame: FrameType, successors: Successors) -> None:
    """A function that is running must find the classes that its objects now have, also for `super()`."""
    owner = frame.f_locals.get("__class__")
    frame.f_globals.update(successors.namespace_for(frame.f_globals) or {})
    for member in vars(owner).values() if isinstance(owner, type) else ():
        if getattr(member, "__code__", None) is frame.f_code:
            with contextlib.suppress(CannotKeep):
                cell = member.__closure__[frame.f_code.co_freevars.index("__class__")]
                cell.cell_contents = successors.of(owner)
