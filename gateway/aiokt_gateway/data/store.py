"""Objects coming into the store and going out. The row comes first, so no chunk of it is collected."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from aiokt.wire.data.batches import a_few_at_once, asked_batch, batches_of
from aiokt.wire.data.reading import ChunkReader, ChunkSource, through_gateway
from aiokt.wire.errors import DataLost, LimitExceeded
from aiokt.wire.schema.data import OpenedObject, check_object_id
from aiokt.wire.storage.blobs import Operate, digest_of
from aiokt.wire.storage.listing import Listing, Sizes
from aiokt_gateway.data.collector import sweep
from aiokt_gateway.data.registry import LEASE, ObjectRegistry
from aiokt_gateway.data.tree import holders_for_client, holders_for_pod, with_gone_as_silent
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import Hold, PodCopy, Quota
from aiokt_gateway.store.objects.base import Objects

_BUCKET_QUOTA = 1024**4
_DISK_KEPT_FREE = 256 * 1024**2  # for jobs, logs and code
_HURRIED_GRACE = 1.0  # when the disk is full
_IN_MEMORY_FOR = 60.0  # after which a file that was written with its hash may have been read from a disk


class DataStore:
    def __init__(self, settings: GatewaySettings, objects: Objects) -> None:
        self.registry = ObjectRegistry(settings)
        self._settings = settings
        self._objects = objects
        self._storing: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def quota(self) -> int:
        if self._settings.data_quota is not None:
            return self._settings.data_quota
        if self._settings.shared is not None:
            return _BUCKET_QUOTA
        return (await asyncio.to_thread(shutil.disk_usage, self._settings.data)).total // 2

    def directory(self, namespace: str) -> str | None:
        """Where the chunks are, if they are files of this gateway's."""
        return self._objects.data(namespace).directory

    async def usage(self, namespace: str) -> int:
        """With each chunk counted once. It reads every listing."""
        chunks, counted = await self.registry.stored_chunks(namespace)
        return max(await self.registry.read(data_tables.usage, namespace) - counted, 0) + sum(chunks.values())

    async def begin(self, namespace: str, id: str, packed: bytes, holds: Sequence[Hold]) -> list[str]:
        """Gives the chunks that the store lacks."""
        listing = await asyncio.to_thread(Listing.parse, packed)
        await self.add(namespace, id, packed, listing, "arriving", holds)
        missing = await self._objects.data(namespace).missing_chunks(listing.sizes)
        try:
            await self._check_disk(namespace, sum(listing.sizes[digest] for digest in missing))
        except LimitExceeded:
            await self.registry.delete(namespace, id)
            raise
        return missing

    async def write(self, namespace: str, id: str, digests: list[str], chunks: Sequence[bytes]) -> None:
        batch = asked_batch(await self.registry.sizes(namespace, id), digests)
        if list(map(len, chunks)) != list(batch.values()):
            raise ValueError("the chunks do not have the sizes that their listing gives")
        if (await self.registry.find(namespace, id)).state in ("in pods", "fetched"):
            raise ValueError("that object was made in a pod, and only that can give its chunks")
        await self._write(namespace, dict(zip(batch, chunks, strict=True)))

    async def commit(self, namespace: str, id: str, *, flush: bool, checked: bool = False) -> list[str]:
        """Gives the chunks that are still missing. With none, it can be read from now on."""
        blobs, sizes = self._objects.data(namespace), await self.registry.sizes(namespace, id)
        checked_at = time.time() if checked else None  # by the clock that files have
        if not (missing := await blobs.settle(sizes, flush=flush)):
            state = "flushed" if flush or blobs.directory is None else "written"
            await self.registry.write(data_tables.mark_whole, namespace, id, state, checked_at)
        return missing

    async def publish(
        self, namespace: str, id: str, packed: bytes, holds: Sequence[Hold], pod: PodCopy
    ) -> None:
        """An object that stays in the pod that made it."""
        await self.add(
            namespace, id, packed, await asyncio.to_thread(Listing.parse, packed), "in pods", holds
        )
        await self.registry.write(data_tables.add_copy, namespace, id, pod)

    async def open(
        self,
        namespace: str,
        id: str,
        *,
        pod: PodCopy | None = None,
        siblings: set[str] | None = None,
        in_place: bool = False,
    ) -> OpenedObject:
        """A `pod` takes its place in the tree. Its `siblings` are all the replicas that its service has."""
        registry = self.registry
        row, packed = await registry.find(namespace, id), await registry.listing(namespace, id)
        if pod is not None:
            await registry.write(data_tables.add_copy, namespace, id, pod)
        copies, now = await registry.read(data_tables.copies, namespace, id), registry.clock()
        if pod is not None and siblings is not None:
            copies = with_gone_as_silent(copies, pod.service, siblings)
        is_stored = row.state in ("written", "flushed")
        holders = (
            holders_for_client(copies, now, is_stored=is_stored)
            if pod is None
            else holders_for_pod(copies, pod.replica, now, is_stored=is_stored)
        )
        return OpenedObject(
            packed,
            tuple(holders),
            directory=self.directory(namespace) if is_stored and in_place else None,
            checked=row.checked if row.checked and 0 <= time.time() - row.checked < _IN_MEMORY_FOR else None,
            lasts=row.expires and max(row.expires - now, 1e-3),
            has_links=is_stored and self.directory(namespace) is None,
        )

    async def read(self, namespace: str, id: str, digests: list[str]) -> list[bytes]:
        await self._asked(namespace, id, digests)
        try:
            return await self._objects.data(namespace).read_chunks(digests)
        except FileNotFoundError as error:
            raise DataLost(str(error)) from None

    async def links(self, namespace: str, id: str, digests: list[str]) -> list[str]:
        return await self._objects.data(namespace).links(list(await self._asked(namespace, id, digests)))

    async def keep(self, namespace: str, ids: Sequence[str], holds: Sequence[Hold], gateway: Operate) -> None:
        """Have these objects outlive their clients, their pods and a power cut, while they are held."""
        for id in ids:
            await self.registry.find(namespace, check_object_id(id))  # a hold would bring back an expired one
        await self.registry.write(data_tables.hold, namespace, ids, holds)
        for id in ids:
            async with self._storing.setdefault((namespace, id), asyncio.Lock()):
                await self._make_durable(namespace, id, gateway)
        # The holder is recorded only after this, so the collector ends a hold that falls due meanwhile.
        if any(hold.until - self.registry.clock() < LEASE / 2 for hold in holds):
            fresh = [self.registry.lease(hold.kind, hold.name) for hold in holds]
            await self.registry.write(data_tables.hold, namespace, ids, fresh)

    async def _make_durable(self, namespace: str, id: str, gateway: Operate) -> None:
        if (state := (await self.registry.find(namespace, id)).state) == "flushed":
            return
        if state == "arriving":
            raise DataLost(f"the data {id[:8]} has not been sent whole")
        if state != "written":
            sizes = await self.registry.sizes(namespace, id)
            await self._within_quota(namespace, None, data_tables.make_room, id)
            await self._pull(
                namespace, id, await self._objects.data(namespace).missing_chunks(sizes), gateway
            )
        if missing := await self.commit(namespace, id, flush=True):
            raise DataLost(f"the store has lost {len(missing)} chunks of the data {id[:8]}; make it again")

    async def _pull(self, namespace: str, id: str, digests: list[str], gateway: Operate) -> None:
        async def find() -> list[ChunkSource]:
            return [through_gateway(gateway, id, each) for each in (await self.open(namespace, id)).holders]

        async def pull(batch: Sizes) -> None:
            await self._write(namespace, await reader.read(batch))

        sizes, reader = await self.registry.sizes(namespace, id), ChunkReader(await find(), find)
        lacking = {digest: sizes[digest] for digest in digests}
        await self._check_disk(namespace, sum(lacking.values()))
        await a_few_at_once(batches_of(lacking), pull)

    async def add(
        self,
        namespace: str,
        id: str,
        packed: bytes,
        listing: Listing,
        state: data_tables.ObjectState,
        holds: Sequence[Hold],
        *,
        may_share: bool = False,
    ) -> None:
        """With `may_share`, chunks that are stored need no room. Who is told that learns what is stored."""
        row = check_object_id(id), packed, listing.size, state, holds
        await self._within_quota(namespace, listing if may_share else None, data_tables.add, *row)
        self.registry.remember(namespace, id, listing.sizes)

    async def _within_quota(
        self,
        namespace: str,
        sharing: Listing | None,
        work: Callable[..., Awaitable[Exception | None]],
        *row: Any,
    ) -> None:
        """What objects share is costly to find, so that is done only if there seems to be no room."""
        registry, limit = self.registry, await self.quota()

        async def exact_quota() -> Quota:
            chunks, counted = await registry.stored_chunks(namespace)
            new = sum(size for each, size in sharing.sizes.items() if each not in chunks) if sharing else 0
            shared = max(counted - sum(chunks.values()), 0)
            return Quota(limit, shared, sharing.size - new if sharing else 0)

        with contextlib.suppress(LimitExceeded):
            return await registry.write(work, namespace, *row, Quota(limit))
        try:
            return await registry.write(work, namespace, *row, await exact_quota())
        except LimitExceeded:
            if not await self._drop_unfinished_puts(namespace):
                raise
        await registry.write(work, namespace, *row, await exact_quota())

    async def _drop_unfinished_puts(self, namespace: str) -> int:
        """Those that are still under way have their clients' holds too."""
        return await self.registry.let_go(partial(data_tables.resumable, namespace=namespace))

    async def _asked(self, namespace: str, id: str, digests: list[str]) -> Sizes:
        """To list a chunk is not yet to have it: only an object that was committed can be read here."""
        if (await self.registry.find(namespace, id)).state not in ("written", "flushed"):
            raise DataLost("it is not in the store")
        return asked_batch(await self.registry.sizes(namespace, id), digests)

    async def _write(self, namespace: str, chunks: dict[str, bytes]) -> None:
        if await asyncio.to_thread(lambda: any(digest_of(data) != each for each, data in chunks.items())):
            raise ValueError("a chunk does not have the hash that its listing gives")
        await self._objects.data(namespace).add_chunks(chunks)

    async def _check_disk(self, namespace: str, size: int) -> None:
        async def free_bytes() -> int:
            return (await asyncio.to_thread(shutil.disk_usage, self._settings.data)).free

        self.registry.arrived += size
        if self._settings.shared is None and size and size > await free_bytes() - _DISK_KEPT_FREE:
            await self._drop_unfinished_puts(namespace)
            await sweep(self.registry, self._objects, namespace, _HURRIED_GRACE)
            if size > (free := await free_bytes()) - _DISK_KEPT_FREE:
                raise LimitExceeded(
                    f"the gateway's disk has {free / 2**20:,.0f} MiB free, which is too little for "
                    f"{size / 2**20:,.0f} MiB more. Delete keys, refs or jobs, or give it a larger volume"
                )
