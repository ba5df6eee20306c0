"""The worker's side of the operations "edit.stage" and "edit.commit"."""

import asyncio
import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.editing import project
from aiokt_pod.worker.editing.edit import Edit
from aiokt_pod.worker.editing.project import CannotKeep
from aiokt_pod.worker.importing import command_line
from aiokt_pod.worker.methods import TargetMethods, interface_of, offers_of
from aiokt_pod.worker.starting import describe

_COLLECT_AFTER = 2.0  # so that the first calls after an edit need not wait for it


class Editor:
    def __init__(
        self,
        instance: object,
        assignment: Assignment,
        imported_at: float,
        on_offers: Callable[[dict[str, TargetMethods]], None],
    ) -> None:
        self._imported_at = imported_at
        self._instance = instance
        self._assignment = assignment
        self._on_offers = on_offers
        self._staged: Edit | None = None
        self._collection: asyncio.TimerHandle | None = None

    def perform(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Gives `{"unfit": why}` if only a new worker will do. Raises StartupError if the code is broken."""
        try:
            return self._stage(**arguments) if name == "edit.stage" else self._commit()
        except CannotKeep as error:
            return {"unfit": str(error)}
        except Error:
            raise
        except Exception as error:  # the objects that it looks into may do anything
            return {"unfit": f"looking into the instance raised {describe(error)}"}
        finally:
            if self._collection is not None:
                self._collection.cancel()
            # Modules are full of cycles, and may hold far more memory than the collector can see.
            self._collection = asyncio.get_running_loop().call_later(_COLLECT_AFTER, gc.collect)

    def discard(self) -> None:
        self._staged = None

    def _stage(self, assignment: Any, changed_files: list[str]) -> dict[str, Any]:
        self.discard()
        new = dataclass_codec.load(Assignment, assignment)
        if command_line(new)[1:] != command_line(self._assignment)[1:]:
            raise CannotKeep("the script's arguments changed")
        if file := _changed_library(new.library_path or (), self._imported_at):
            raise CannotKeep(f"{file} has changed, which is not one of the project's files")
        edit = Edit(self._instance, self._assignment, new, changed_files)
        offers = offers_of(self._instance, edit.target)
        if ("check_health" in offers) != hasattr(type(self._instance), "check_health"):
            raise CannotKeep("check_health was added or removed")
        self._staged = edit
        return dict(dataclass_codec.dump(interface_of(offers, edit.target)))

    def _commit(self) -> dict[str, Any]:
        edit, self._staged = self._staged, None
        if edit is None:
            raise CannotKeep("the worker was replaced during the deploy")
        edit.commit()
        self._assignment = edit.assignment
        self._on_offers(offers_of(self._instance))
        return {}


def _changed_library(library_path: Iterable[str], since: float) -> str | None:
    """Only there, since libraries also write modules into caches as they run."""
    directories = tuple(os.path.join(directory, "") for directory in library_path)
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, KeyError, OSError):
            file: str = object.__getattribute__(module, "__dict__")["__file__"]
            is_library = file.startswith(directories) and not project.is_own(file)
            if is_library and since < os.stat(file).st_mtime <= time.time():
                return file
    return None
