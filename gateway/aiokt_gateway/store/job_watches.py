"""Telling those who wait on jobs that this gateway may have ended one, or added to its output."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Collection, Iterator
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class JobWatch:
    def __init__(self, ids: Collection[str]) -> None:
        self.changed = set(ids)
        self.stirred = asyncio.Event()

    async def changes(self) -> set[str]:
        """The jobs to read again. At first, all."""
        while not self.changed:
            self.stirred.clear()
            await self.stirred.wait()
        changed, self.changed = self.changed, set()
        return changed


class Watches:
    def __init__(self) -> None:
        self._watches = defaultdict[tuple[str, str], set[JobWatch]](set)
        self._unsure: set[tuple[str, str]] = set()

    @contextlib.contextmanager
    def watching(self, namespace: str, ids: Collection[str]) -> Iterator[JobWatch]:
        watch, names = JobWatch(ids), {(namespace, id) for id in ids}
        for name in names:
            self._watches[name].add(watch)
        try:
            yield watch
        finally:
            for name in names:
                self._watches[name].remove(watch)
                if not self._watches[name]:
                    del self._watches[name]

    def told_of(self, namespace: str, ids: Collection[str], change: "asyncio.Future[T]") -> Awaitable[T]:
        """They hear of it even if our caller has left."""
        change.add_done_callback(partial(self._tell, namespace, ids))
        return asyncio.shield(change)

    def _tell(self, namespace: str, ids: Collection[str], change: "asyncio.Future[Any]") -> None:
        """A change that failed may have been made. Its watchers look again once the database answers."""
        self._unsure.update((namespace, id) for id in ids if (namespace, id) in self._watches)
        while self._unsure and not change.exception():
            name = self._unsure.pop()
            for watch in self._watches.get(name, ()):
                watch.changed.add(name[1])
                watch.stirred.set()
