"""Blobs in a directory of the gateway's own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from typing import Any

from aiokt.wire.storage.blobs import BlobStore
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
    is_on_this_host = True

    def __init__(self, directory: BlobStore) -> None:
        self._directory = directory

    async def missing(self, digests: Iterable[str]) -> list[str]:
        return await asyncio.to_thread(self._directory.missing, digests)

    async def absent(self, digests: Collection[str]) -> list[str]:
        return await asyncio.to_thread(self._directory.absent, digests)

    async def write(self, upload: str, pieces: Iterable[Sequence[Any]]) -> None:
        await asyncio.to_thread(self._directory.write, upload, pieces)

    async def read(self, digests: Sequence[str], offset: int = 0) -> list[list[Any]]:
        return await asyncio.to_thread(self._directory.read, digests, offset)

    async def collect(self, in_use: InUse, older_than: float) -> None:
        if (keep := await in_use()) is not None:
            await asyncio.to_thread(self._directory.collect, keep, older_than)

    @contextlib.asynccontextmanager
    async def on_disk(self, digests: Collection[str]) -> AsyncIterator[BlobStore]:
        yield self._directory
