"""The objects that a pod has made or reads. Each chunk is fetched once, however many ask for it."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.data.batches import a_few_at_once, batches_of
from aiokt.wire.data.reading import ChunkReader, ChunkSource
from aiokt.wire.errors import DataLost, LimitExceeded
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.schema.data import OpenedObject, new_object_id
from aiokt.wire.storage.blobs import BlobStore
from aiokt.wire.storage.listing import Listing, Sizes
from aiokt_pod.data.cache import ChunkCache
from aiokt_pod.data.requests import GatewayRequests
from aiokt_pod.data.sources import sources_of

T = TypeVar("T")
ReadMounted = Callable[[Sizes, bool], Awaitable[list[bytes] | None]]  # from a mount's files, if they have it

_CONFIRM_EVERY = 30.0
_CONFIRMED_AT_A_TIME = 1000
_COPIES_KNOWN = 10_000  # beside those that were made here
_REPORTED = 32
_FETCHES_AT_ONCE = 4  # of one object. One limit for all could be used up by pods that wait for each other


@dataclass(eq=False)
class PodObject:
    id: str
    packed: bytes
    sizes: Sizes
    grant: str
    reader: ChunkReader | None = None  # None: it was made here, so its chunks stay until it is deleted
    expires: float = math.inf
    in_place: BlobStore | None = None  # the gateway's own directory, while the chunks there are sound
    checked: float | None = None
    checking: asyncio.Lock = field(default_factory=asyncio.Lock)
    fetches: asyncio.Semaphore = field(default_factory=partial(asyncio.Semaphore, _FETCHES_AT_ONCE))
    arriving: "dict[str, asyncio.Task[Exception | None]]" = field(default_factory=dict)  # by digest
    mounted: list[ReadMounted] = field(default_factory=list)


class PodObjects:
    def __init__(self, cache: ChunkCache, gateway: GatewayRequests) -> None:
        self.cache = cache
        self.gateway = gateway
        self.by_grant: dict[str, PodObject] = {}
        self.on_change: Callable[[], None] = ignore  # to `latest`
        self.latest: tuple[str, ...] = ()  # the ids of those that workers have had whole
        self._made: dict[str, PodObject] = {}
        self._unpublished: set[str] = set()
        self._copies: OrderedDict[str, PodObject] = OrderedDict()
        self._listed: Counter[str] = Counter()  # by digest: in how many objects
        self._left: list[str] = []  # copies that the gateway still counts on
        self._opening: dict[str, asyncio.Task[PodObject | Exception]] = {}
        self._tidying: asyncio.Task[Exception | None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def known(self, id: str) -> PodObject:
        if (found := self._made.get(id) or self._copies.get(id)) is None:
            raise DataLost("the pod no longer has it")
        return found

    async def open(self, id: str) -> PodObject:
        if id in self._made:
            return self._made[id]
        if (copy := self._copies.get(id)) is not None and time.monotonic() < copy.expires:
            self._copies.move_to_end(id)
            return copy
        if id not in self._opening:
            self._opening[id] = self._start(self._open(id))
            self._opening[id].add_done_callback(lambda _: self._opening.pop(id))
        if isinstance(outcome := await asyncio.shield(self._opening[id]), Exception):
            raise outcome.with_traceback(None)
        return outcome

    async def _open(self, id: str) -> PodObject:
        grant = self._copies[id].grant if id in self._copies else new_object_id()

        async def ask() -> OpenedObject:
            answer = await self.gateway.ask("data.open", {"id": id, "grant": grant})
            return dataclass_codec.load(OpenedObject, answer, strict=False)

        async def find() -> list[ChunkSource]:
            return sources_of(await ask(), id, self.gateway.ask)

        opened = await ask()
        sizes = (await asyncio.to_thread(Listing.parse, opened.listing)).sizes
        if (copy := self._copies.get(id)) is None:
            reader = ChunkReader(sources_of(opened, id, self.gateway.ask), find)
            copy = self._copies[id] = self._add(PodObject(id, opened.listing, sizes, grant, reader))
            copy.in_place, copy.checked = (
                BlobStore(opened.directory) if opened.directory else None,
                opened.checked,
            )
        copy.expires = time.monotonic() + (opened.lasts or math.inf)
        while len(self._copies) > _COPIES_KNOWN:
            self._left.append(oldest := next(iter(self._copies)))
            await self._drop(oldest)
        return copy

    def may_know(self, grant: str) -> bool:
        """The gateway may send a pod here before its answer to this one has arrived."""
        return grant in self.by_grant or bool(self._opening)

    async def wait_for_grant(self, grant: str) -> PodObject:
        if grant not in self.by_grant and self._opening:
            await asyncio.wait(self._opening.values())
        if grant not in self.by_grant:
            raise DataLost("the pod no longer has it")
        return self.by_grant[grant]

    async def reserve(self, sizes: Sizes) -> None:
        """What was made here may have ended since the last review, as when its client has closed."""
        with contextlib.suppress(LimitExceeded):
            return await self.cache.reserve(sizes)
        if self._tidying is None or self._tidying.done():
            self._tidying = self._start(self.review(list(self._made)))
        await asyncio.shield(self._tidying)
        await self.cache.reserve(sizes)

    async def make_whole(self, found: PodObject) -> BlobStore:
        """Gives a directory with all its chunks. The caller protects them."""
        async with found.checking:
            if found.in_place is not None:
                began = time.time()
                is_intact = await asyncio.to_thread(found.in_place.are_intact, found.sizes, found.checked)
                found.in_place, found.checked = found.in_place if is_intact else None, began
        if found.in_place is None:
            await self.reserve(found.sizes)
            lacking = {
                digest: size for digest, size in found.sizes.items() if digest not in self.cache.present
            }
            await a_few_at_once(batches_of(lacking), partial(self._have, found))
        self._report(found.id)
        return found.in_place or self.cache.store

    async def read(self, found: PodObject, batch: Sizes, *, may_fetch: bool) -> list[bytes]:
        for read_mounted in list(found.mounted):
            if (chunks := await read_mounted(batch, may_fetch)) is not None:
                return chunks
        if found.in_place is not None:
            with contextlib.suppress(FileNotFoundError):
                return await asyncio.to_thread(found.in_place.checked_chunks, batch)
        with self.cache.protecting(batch):
            if may_fetch and found.reader is not None:
                await self.reserve(batch)
                await self._have(found, batch)
            if not self.cache.present.issuperset(batch):
                raise DataLost("the pod does not have that part")
            try:
                return await asyncio.to_thread(self.cache.store.checked_chunks, batch)
            except FileNotFoundError as error:
                self.cache.present.difference_update(await asyncio.to_thread(self.cache.store.absent, batch))
                raise DataLost(str(error)) from None

    async def _have(self, found: PodObject, batch: Sizes) -> None:
        lacking = [digest for digest in batch if digest not in self.cache.present]
        if unasked := {digest: batch[digest] for digest in lacking if digest not in found.arriving}:
            self.cache.protect(unasked)
            found.arriving |= dict.fromkeys(unasked, self._start(self._fetch(found, unasked)))
        for fetch in {found.arriving[digest] for digest in lacking}:
            if (error := await asyncio.shield(fetch)) is not None:
                raise error.with_traceback(None)

    async def _fetch(self, found: PodObject, batch: Sizes) -> None:
        try:
            if found.reader is None:
                raise DataLost("the pod that made it has lost a part of it")
            async with found.fetches:
                await asyncio.to_thread(self.cache.store.add, await found.reader.read(batch))
            self.cache.present.update(batch)
        finally:
            self.cache.unprotect(batch)
            for digest in batch:
                del found.arriving[digest]

    async def publish(self, id: str, packed: bytes, sizes: Sizes, **terms: str) -> None:
        """Its chunks are in the cache. It is announced to the end, even if whoever made it stops waiting."""
        self.cache.present.update(sizes)
        self.cache.protect(sizes)
        made = self._made[id] = self._add(PodObject(id, packed, sizes, new_object_id()))
        self._unpublished.add(id)
        if (error := await asyncio.shield(self._start(self._announce(made, terms)))) is not None:
            raise error

    async def _announce(self, made: PodObject, terms: dict[str, str]) -> None:
        try:
            await self.gateway.ask("data.publish", {"id": made.id, "grant": made.grant, **terms})
        except Exception:
            await self._drop(made.id)
            raise
        finally:
            self._unpublished.remove(made.id)
        if "attempt" in terms:  # the store has it now
            self._left.append(made.id)
            await self._drop(made.id)

    async def keep_confirming(self) -> None:
        while True:
            await asyncio.sleep(_CONFIRM_EVERY)
            with contextlib.suppress(Exception):  # whatever went wrong at the gateway must not end this pod
                await self.review(None)

    async def review(self, ids: Sequence[str] | None) -> None:
        """Tell the gateway that these are still here, and drop those that no longer exist."""
        known = {*self._made, *self._copies} - self._unpublished
        waiting = iter(known if ids is None else known.intersection(ids))
        while (kept := list(itertools.islice(waiting, _CONFIRMED_AT_A_TIME))) or self._left:
            left, self._left = self._left[:_CONFIRMED_AT_A_TIME], self._left[_CONFIRMED_AT_A_TIME:]
            left = [id for id in left if id not in self._copies and id not in self._opening]
            for id in await self.gateway.ask("data.confirm", {"kept": kept, "left": left}):
                await self._drop(id)

    def _add(self, found: PodObject) -> PodObject:
        self.by_grant[found.grant] = found
        self._listed.update(iter(found.sizes))
        return found

    async def _drop(self, id: str) -> None:
        if (found := self._made.pop(id, None)) is not None:
            self.cache.unprotect(found.sizes)
        elif (found := self._copies.pop(id, None)) is None:
            return
        del self.by_grant[found.grant]
        self._listed.subtract(iter(found.sizes))
        unlisted = [digest for digest in found.sizes if not self._listed[digest]]
        for digest in unlisted:
            del self._listed[digest]
        await self.cache.discard(unlisted)

    def _report(self, id: str) -> None:
        if id not in self.latest:
            self.latest = (id, *self.latest[: _REPORTED - 1])
            self.on_change()

    def _start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T | Exception]":
        """For work that several wait on, so that it outlasts any of them. Its error is its result."""

        async def outcome() -> T | Exception:
            try:
                return await work
            except Exception as error:
                return error

        self._tasks.add(task := asyncio.create_task(outcome()))
        task.add_done_callback(self._tasks.discard)
        return task
