"""Blobs in a directory of the gateway's own."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from typing import Any

from aiokt.wire.errors import Error
from aiokt.wire.storage.blobs import BlobStore
from aiokt.wire.storage.listing import Sizes
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.base import Blobs, InUse, Objects


class EmbeddedObjects(Objects):
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings

    def blobs(self, namespace: str) -> Blobs:
        return EmbeddedBlobs(BlobStore(self._settings.blob_directory(namespace)))

    async def namespaces(self) -> list[str]:
        return await asyncio.to_thread(self._settings.namespaces_with_blobs)

    async def trim_cache(self) -> None:
        """It has none."""


class EmbeddedBlobs(Blobs):
    def __init__(self, directory: BlobStore) -> None:
        self._directory = directory
        self.directory = str(directory.directory)

    async def missing(self, digests: Iterable[str]) -> list[str]:
        return await asyncio.to_thread(self._directory.missing, digests)

    async def absent(self, digests: Collection[str]) -> list[str]:
        return await asyncio.to_thread(self._directory.absent, digests)

    async def write(self, upload: str, pieces: Iterable[Sequence[Any]]) -> None:
        await asyncio.to_thread(self._directory.write, upload, pieces)

    async def read(self, digests: Sequence[str], offset: int = 0) -> list[list[Any]]:
        return await asyncio.to_thread(self._directory.read, digests, offset)

    async def collect(self, in_use: InUse, older_than: float) -> None:
        began = time.monotonic()  # what is wanted from now on may be missing from the answer
        if (keep := await in_use()) is not None:
            await asyncio.to_thread(
                lambda: self._directory.collect(keep, older_than + time.monotonic() - began)
            )

    async def missing_chunks(self, sizes: Sizes) -> list[str]:
        await self.missing(sizes)
        return await asyncio.to_thread(self._directory.lacking, sizes)

    async def add_chunks(self, chunks: Mapping[str, bytes]) -> None:
        await asyncio.to_thread(self._directory.add, chunks)

    async def settle(self, sizes: Sizes, *, flush: bool) -> list[str]:
        if not (lacking := await asyncio.to_thread(self._directory.lacking, sizes)) and flush:
            await asyncio.to_thread(self._directory.flush, sizes)
        return lacking

    async def links(self, digests: Sequence[str]) -> list[str]:
        raise Error("this gateway has no bucket")

    @contextlib.asynccontextmanager
    async def on_disk(self, digests: Collection[str]) -> AsyncIterator[BlobStore]:
        yield self._directory
