"""The blobs that a pod holds, and when it lets them go."""

import asyncio
import contextlib
import time
from typing import Any

from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.storage.blobs import BlobStore

_CLOCK_GRAIN = 2.0  # of the coarsest file system


class BlobCache:
    def __init__(self, store: BlobStore) -> None:
        self.store = store
        # A local pod is sent nothing. It reads the gateway's own store, which other services need too.
        self._is_ours = False
        self._held: dict[str, ServiceSpec] = {}
        self._latest: list[ServiceSpec] = []  # kept even if it failed, since the next is often much like it
        self._latest_at = 0.0

    async def missing(self, digests: Any) -> list[str]:
        self._is_ours = True
        return await asyncio.to_thread(self.store.missing, digests)

    async def write(self, upload: str, pieces: Any) -> None:
        await asyncio.to_thread(self.store.write, upload, pieces)

    async def read(self, digests: Any, offset: int) -> list[list[Any]]:
        """For a gateway that has lost its own copies."""
        return await asyncio.to_thread(self.store.read, digests, offset)

    def hold(self, name: str, spec: ServiceSpec) -> None:
        self._held[name] = spec
        self._latest, self._latest_at = [spec], time.time()

    async def release(self, name: str) -> None:
        del self._held[name]
        if self._is_ours:
            await asyncio.to_thread(self._collect, [*self._held.values(), *self._latest], self._latest_at)

    def _collect(self, specs: list[ServiceSpec], latest_at: float) -> None:
        with contextlib.suppress(OSError, ValueError):  # the load that has the bad manifest says so
            keep = {digest for spec in specs for digest in self.store.needed_by(spec)}
            # What was sent or asked after since the latest load is for the next, however long that takes.
            self.store.collect(keep, older_than=time.time() - latest_at + _CLOCK_GRAIN)
