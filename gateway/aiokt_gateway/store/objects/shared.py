"""Blobs in a bucket that several gateways share. It says what is stored, and the disk only saves reading."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from aiokt.wire.errors import CallLost, Error, TransientError
from aiokt.wire.schema.rules import check_digest
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.storage.blobs import (
    BATCH_BYTES,
    BlobStore,
    Operate,
    UploadGap,
    checked_piece,
    digest_of,
    pull,
)
from aiokt.wire.storage.listing import CHUNK_BYTES
from aiokt.wire.storage.manifest import MAX_MANIFEST_BYTES
from aiokt_gateway.store.objects.base import Blobs, InUse, Objects
from aiokt_gateway.store.objects.bucket import REQUESTS_AT_ONCE, Bucket, ListedObject
from aiokt_gateway.store.objects.cache import DiskCache
from aiokt_gateway.store.objects.catalog import ROOT, Catalog, Copies, digest_in
from aiokt_gateway.tasks import for_each

logger = logging.getLogger(__name__)

_READ_AHEAD = 16 * BATCH_BYTES


class SharedObjects(Objects):
    def __init__(self, bucket_url: str, cache: Path) -> None:
        self._bucket = Bucket(bucket_url)
        self._cache = DiskCache(cache)
        self._blobs: dict[str, SharedBlobs] = {}

    def blobs(self, namespace: str) -> "SharedBlobs":
        if namespace not in self._blobs:
            self._blobs[namespace] = SharedBlobs(self._bucket, self._cache, namespace)
        return self._blobs[namespace]

    async def namespaces(self) -> list[str]:
        return await self._bucket.folders(ROOT)

    async def trim_cache(self) -> None:
        for blobs in self._blobs.values():
            blobs.catalog.forget_listings()
        await self._cache.trim()


class SharedBlobs(Blobs):
    directory = None

    def __init__(self, bucket: Bucket, cache: DiskCache, namespace: str) -> None:
        self.catalog = Catalog(bucket, namespace)
        self._bucket = bucket
        self._cache = cache
        self._namespace = namespace
        self._directory = cache.directory(namespace)
        self._downloading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def missing(self, digests: Iterable[str]) -> list[str]:
        if not (asked := await asyncio.to_thread(lambda: list(dict.fromkeys(map(check_digest, digests))))):
            return []
        await self.catalog.want(asked)
        return await self.absent(asked)

    async def absent(self, digests: Collection[str]) -> list[str]:
        """A blob that has only condemned copies is copied anew, since they may go at any moment."""
        if not digests:
            return []
        condemned, _ = await self.catalog.condemned()  # first: a note goes only after its copies
        copies = await self.catalog.copies(digests)
        doomed = [digest for digest, found in copies.items() if all(each.path in condemned for each in found)]
        lost: set[str] = set()
        if doomed:
            async with self.on_disk(doomed) as directory:
                lost.update(await asyncio.to_thread(directory.absent, doomed))
                await self._upload(set(doomed) - lost)
        return [digest for digest in digests if digest not in copies or digest in lost]

    async def write(self, upload: str, pieces: Iterable[Sequence[Any]]) -> None:
        checked = [checked_piece(piece) for piece in pieces]
        finished = {digest for digest, _, _, last in checked if last}
        with self._cache.holding(self._namespace, finished):
            try:
                await asyncio.to_thread(self._directory.write, upload, checked)
            except UploadGap as error:  # a client starts again on this error
                raise CallLost(f"another gateway may have the start of this file: {error}") from None
            await self._upload(finished)

    async def read(self, digests: Sequence[str], offset: int = 0) -> list[list[Any]]:
        rest = [check_digest(digest) for digest in digests]
        while rest:
            count = await self._how_many_to_read(rest)
            async with self.on_disk(rest[:count]) as directory:
                if batch := await asyncio.to_thread(directory.read, rest[:count], offset):
                    return batch
            rest, offset = rest[count:], 0
        return []

    async def add_chunks(self, chunks: Mapping[str, bytes]) -> None:
        """Chunks pass by the disk, in and out, since a transfer may be far larger than that."""
        await for_each(chunks, lambda digest: self.catalog.add(digest, chunks[digest]), REQUESTS_AT_ONCE)

    async def read_chunks(self, digests: Sequence[str]) -> list[bytes]:
        copies, found = await self._copies_of(digests), dict[str, bytes]()

        async def download(digest: str) -> None:
            copy = copies[digest][-1]
            if copy.size <= CHUNK_BYTES and (data := await self._bucket.get(copy.path, range(copy.size))):
                found[digest] = data

        await for_each(copies, download, REQUESTS_AT_ONCE)
        sound = await asyncio.to_thread(lambda: {each for each in found if digest_of(found[each]) == each})
        if rest := [digest for digest in digests if digest not in sound]:  # moved or damaged
            found |= zip(rest, await super().read_chunks(rest), strict=True)
        return [found[digest] for digest in digests]

    async def collect(self, in_use: InUse, older_than: float) -> None:
        cutoff = time.time() - older_than

        async def needed() -> set[str] | None:
            # In this order: by the time that a note has expired, its deploy is in a record.
            wanted = await self.catalog.wanted_since(cutoff)
            return None if (used := await in_use()) is None else wanted | used

        if (keep := await needed()) is None:
            return
        if garbage := [
            copy
            for digest, copies in (await self.catalog.copies()).items()
            for copy in (copies[:-1] if digest in keep else copies)
            if copy.written <= cutoff
        ]:
            await self.catalog.condemn(garbage)
        condemned, notes = await self.catalog.condemned()  # also by a collector that did not finish
        if notes and (keep := await needed()) is not None:
            await self.absent(keep.intersection(map(digest_in, condemned)))
            await for_each(condemned, self._bucket.delete, REQUESTS_AT_ONCE)
            await for_each(notes, self._bucket.delete, REQUESTS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def on_disk(self, digests: Collection[str]) -> AsyncIterator[BlobStore]:
        with self._cache.holding(self._namespace, digests):
            await self._fetch(digests)
            yield self._directory

    async def links(self, digests: Sequence[str]) -> list[str]:
        if len(copies := await self._copies_of(digests)) < len(digests):
            raise Error("some of its chunks are missing")
        return list(await self._bucket.links([copies[digest][-1].path for digest in digests]))

    async def push(self, pod: Operate, spec: ServiceSpec) -> None:
        try:
            await self._fetch(spec.manifests())
        except TransientError:  # a pod that has all its files needs nothing of the bucket
            with contextlib.suppress(Error, ValueError):
                upload = secrets.token_hex(8)
                async for batch in pull(pod, dict.fromkeys(spec.manifests(), MAX_MANIFEST_BYTES)):
                    await asyncio.to_thread(self._directory.write, upload, batch)
        await super().push(pod, spec)

    async def _copies_of(self, digests: Sequence[str]) -> Copies:
        copies = await self.catalog.copies(digests, fresh=False)
        return copies if len(copies) == len(digests) else await self.catalog.copies(digests)

    async def _upload(self, digests: Iterable[str]) -> None:
        await for_each(
            digests, lambda each: self.catalog.add(each, self._directory.path(each)), REQUESTS_AT_ONCE
        )

    async def _how_many_to_read(self, digests: list[str]) -> int:
        """Enough to fill some batches, though a reader may ask for far more than the disk holds."""
        uncached = await asyncio.to_thread(self._directory.absent, digests)
        if digests[0] not in uncached:
            return digests.index(uncached[0]) if uncached else len(digests)
        copies = await self.catalog.copies(uncached, fresh=False)
        if digests[0] not in copies:
            copies = await self.catalog.copies(uncached)
        room = _READ_AHEAD
        for count, digest in enumerate(digests, 1):
            if digest in copies and (room := room - copies[digest][-1].size) <= 0:
                return count
        return len(digests)

    async def _fetch(self, digests: Collection[str]) -> None:
        """An earlier listing is tried first. A copy may have been replaced since any listing."""
        tried: set[ListedObject] = set()
        fresh = False
        while digests and (digests := await asyncio.to_thread(self._directory.missing, digests)):
            copies = await self.catalog.copies(digests, fresh=fresh)
            untried = [max(left) for found in copies.values() if (left := set(found) - tried)]
            if fresh and not untried:
                return
            await for_each(untried, self._download, REQUESTS_AT_ONCE)
            tried.update(untried)
            fresh = True

    async def _download(self, copy: ListedObject) -> None:
        digest, upload = digest_in(copy.path), secrets.token_hex(8)
        async with self._downloading.setdefault(digest, asyncio.Lock()):
            if not await asyncio.to_thread(self._directory.absent, [digest]):
                return
            try:
                async with contextlib.aclosing(self._bucket.parts(copy)) as parts:
                    async for part in parts:
                        await asyncio.to_thread(self._directory.write, upload, [(digest, *part)])
            except UploadGap:
                raise  # our own disk's doing
            except ValueError:
                await self._found_damaged(copy)

    async def _found_damaged(self, copy: ListedObject) -> None:
        """After a second reading, every gateway takes the blob for missing, so it is sent again."""
        logger.error("%s in the bucket %s does not have its hash", copy.path, self._bucket.url)
        condemned, _ = await self.catalog.condemned()
        await (self._bucket.delete(copy.path) if copy.path in condemned else self.catalog.condemn([copy]))
