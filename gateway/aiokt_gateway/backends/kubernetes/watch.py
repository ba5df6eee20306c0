"""Following a collection of objects through expired versions, silence and outages."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import AuthError
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import Json, name_of
from aiokt_gateway.tasks import Tasks, task_group

logger = logging.getLogger(__name__)

WATCH_SECONDS = 24.0  # A watch that has gone silent is noticed a little after this.
LIST_SPACING = 0.1  # Anyone with a wrong token can ask for a refresh.
LONGEST_PAUSE = 15.0
REFUSED_PAUSE = 60.0  # of a watch whose right is optional, and so may be missing for good

Changed = Callable[[Json | None, Json | None], None]  # before, after


class Watch:
    """Lists, then watches, and lists again whenever a change may have been missed."""

    is_optional = False

    def __init__(self, api: KubernetesApi, tasks: Tasks, path: str, **selectors: str) -> None:
        self.error: Exception | None = None  # why the last attempt failed
        self._logged: str | None = None  # since a watch last worked, which a list does not prove
        self._api = api
        self._path = path
        self._selectors = selectors
        self._next_list = asyncio.Event()
        self._wanted = asyncio.Event()
        self._task = tasks.keep_running(f"the watch of {path}", self._run, vital=True)
        self._first_list = self._next_list

    async def started(self) -> None:
        """Wait until the first list has been taken in, or has failed."""
        await self._first_list.wait()

    async def refresh(self) -> None:
        """Wait for a list that begins after this call. Callers share one."""
        self._wanted.set()
        await self._next_list.wait()

    async def aclose(self) -> None:
        self._task.cancel()
        await self._task.wait()
        self._next_list.set()

    async def _list(self) -> Json:
        raise NotImplementedError

    def _take(self, item: Json, *, deleted: bool) -> None:
        raise NotImplementedError

    async def _run(self) -> None:
        failures = 0
        while True:
            try:
                version = await self._list_for_waiters()
                await self._watch_until_wanted(version)
                failures = 0
            except Exception as error:  # Nothing may end the watch.
                if str(error) != self._logged:
                    self._logged, unexpected = str(error), not isinstance(error, FAILURES)
                    logger.warning("Cannot watch %s: %s", self._path, error, exc_info=unexpected)
                self.error = error
                failures += 1
                pause = backoff(failures, 2 * LIST_SPACING, LONGEST_PAUSE)
                if self.is_optional and isinstance(error, AuthError):
                    pause = backoff(failures, REFUSED_PAUSE, REFUSED_PAUSE)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._wanted.wait()
            await asyncio.sleep(LIST_SPACING)

    async def _list_for_waiters(self) -> str:
        listed, self._next_list = self._next_list, asyncio.Event()
        self._wanted.clear()
        try:
            listing = await self._list()
            self.error = None
            return str(listing["metadata"]["resourceVersion"])
        finally:
            listed.set()

    async def _watch_until_wanted(self, version: str) -> None:
        async def stop_when_wanted() -> None:
            await self._wanted.wait()
            group.cancel_scope.cancel()

        async with task_group() as group:
            group.start_soon(stop_when_wanted)
            await self._watch(version)

    async def _watch(self, version: str) -> None:
        """Returns once `version` has expired, which the server says inside a 200 response."""
        while True:
            events = self._api.watch(self._path, WATCH_SECONDS, resourceVersion=version, **self._selectors)
            async with aclosing(events):
                async for event in events:
                    self._logged = None
                    if event["type"] == "ERROR":
                        return
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._take(event["object"], deleted=event["type"] == "DELETED")
            await asyncio.sleep(LIST_SPACING)


class Mirror(Watch):
    """A copy of the collection, by name. `changed` hears of every difference, however it was found."""

    def __init__(
        self, api: KubernetesApi, tasks: Tasks, path: str, changed: Changed, **selectors: str
    ) -> None:
        super().__init__(api, tasks, path, **selectors)
        self.items: dict[str, Json] = {}
        self._changed = changed

    async def _list(self) -> Json:
        listing = await self._api.listing(self._path, **self._selectors)
        found = {name_of(item): item for item in listing.get("items") or ()}
        for name in self.items.keys() - found.keys():
            self._take(self.items[name], deleted=True)
        for item in found.values():
            self._take(item, deleted=False)
        return listing

    def _take(self, item: Json, *, deleted: bool) -> None:
        name = name_of(item)
        item["metadata"].pop("managedFields", None)
        before = self.items.pop(name, None)
        if before and before["metadata"]["uid"] != item["metadata"]["uid"]:
            self._changed(before, None)
            before = None
        if deleted:
            self._changed(item, None)
            return
        self.items[name] = item
        if not before or before["metadata"]["resourceVersion"] != item["metadata"]["resourceVersion"]:
            self._changed(before, item)


class News(Watch):
    """Objects as they appear or change from now on. Nothing is kept, and an outage loses some."""

    def __init__(self, api: KubernetesApi, tasks: Tasks, path: str, heard: Callable[[Json], None]) -> None:
        super().__init__(api, tasks, path)
        self._heard = heard

    async def _list(self) -> Json:
        return await self._api.listing(self._path, limit="1")

    def _take(self, item: Json, *, deleted: bool) -> None:
        if not deleted:
            self._heard(item)
