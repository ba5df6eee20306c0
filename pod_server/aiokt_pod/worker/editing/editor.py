"""The worker's side of the operations "edit.stage" and "edit.commit"."""

import asyncio
import gc
from collections.abc import Callable
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.editing.edit import Edit
from aiokt_pod.worker.editing.project import CannotKeep
from aiokt_pod.worker.methods import TargetMethods, interface_of, offers_of
from aiokt_pod.worker.starting import describe

_COLLECT_AFTER = 2.0  # so that the first calls after an edit need not wait for it


class Editor:
    def __init__(
        self, instance: object, assignment: Assignment, on_offers: Callable[[dict[str, TargetMethods]], None]
    ) -> None:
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
