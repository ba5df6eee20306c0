"""All that a gateway does with blobs, wherever they are kept."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiokt.wire.schema.rules import require
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.storage.blobs import BlobStore, Operate, lacked_by, send
from aiokt_gateway.service_key import ServiceKey

# The blobs that are in use, or None if that is not known.
InUse = Callable[[], Awaitable[set[str] | None]]


class Blobs(ABC):
    """One namespace's blobs. While they cannot be reached, any method may raise TransientError."""

    is_on_this_host: bool  # so that a local pod need not be sent them

    @abstractmethod
    async def missing(self, digests: Iterable[str]) -> list[str]:
        """Those not stored. The others count as new again, so that `collect` spares them."""

    @abstractmethod
    async def absent(self, digests: Collection[str]) -> list[str]:
        """As `missing`, but it spares nothing."""

    @abstractmethod
    async def write(self, upload: str, pieces: Iterable[Sequence[Any]]) -> None:
        """Take `[digest, offset, data, last]` pieces. A blob is safe once its last has been taken."""

    @abstractmethod
    async def read(self, digests: Sequence[str], offset: int = 0) -> list[list[Any]]:
        """One batch of pieces, from `offset` in the first blob on. Blobs that are not stored are left out."""

    @abstractmethod
    async def collect(self, in_use: InUse, older_than: float) -> None:
        """Delete the blobs that are not in use, and that nobody wanted for `older_than` seconds."""

    @abstractmethod
    def on_disk(self, digests: Collection[str]) -> AbstractAsyncContextManager[BlobStore]:
        """A directory that, for as long as the block lasts, has those of the blobs that are stored."""

    async def sizes(self, spec: ServiceSpec) -> dict[str, int | None]:
        """What it needs, as far as its manifests are stored. Raises ValueError for a bad manifest."""
        async with self.on_disk(spec.manifests()) as directory:
            return await asyncio.to_thread(directory.sizes, spec)

    async def lacking(self, spec: ServiceSpec) -> dict[str, int | None]:
        sizes = await self.sizes(spec)
        return {digest: sizes[digest] for digest in await self.absent(sizes)}

    async def require(self, spec: ServiceSpec) -> None:
        """Raises unless all that it needs is stored, and will stay until its record is."""
        missing = await self.missing(await self.sizes(spec))
        require(
            not missing,
            f"{len(missing)} of the revision's files were not uploaded, or are lost; deploy it again",
        )

    async def push(self, pod: Operate, spec: ServiceSpec) -> None:
        lacked = await lacked_by(pod, list(await self.sizes(spec)))
        async with self.on_disk(lacked) as directory:
            await send(pod, await asyncio.to_thread(lambda: {each: directory.path(each) for each in lacked}))


class Objects(ABC):
    @abstractmethod
    def blobs(self, namespace: str) -> Blobs: ...

    def replayed(self, service: ServiceKey) -> Blobs:
        """The values that a service replays. They pass for a namespace, and no real one has a dot."""
        return self.blobs(f"{service.namespace}.{service.name}")

    @abstractmethod
    async def namespaces(self) -> list[str]:
        """Those that may have blobs."""

    @abstractmethod
    async def trim_cache(self) -> None: ...
