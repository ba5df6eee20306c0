"""All that a gateway does with blobs, wherever they are kept."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiokt.wire.schema.rules import require
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.storage.blobs import BlobStore, Operate, lacked_by, send
from aiokt.wire.storage.listing import Sizes
from aiokt_gateway.service_key import ServiceKey

# The blobs that are in use, or None if that is not known.
InUse = Callable[[], Awaitable[set[str] | None]]
DATA_AREA = "._data"  # after a namespace. No service has such a name


class Blobs(ABC):
    """One namespace's blobs. While they cannot be reached, any method may raise TransientError."""

    directory: str | None  # that has them all, so that processes on this machine need not be sent them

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

    async def missing_chunks(self, sizes: Sizes) -> list[str]:
        """As `missing`, for blobs whose sizes are known."""
        return await self.missing(sizes)

    @abstractmethod
    async def add_chunks(self, chunks: Mapping[str, bytes]) -> None:
        """Whole blobs, whose hashes are known to be right. Only `settle` makes them safe."""

    async def read_chunks(self, digests: Sequence[str]) -> list[bytes]:
        """Raises FileNotFoundError for one that is missing or damaged."""
        async with self.on_disk(digests) as directory:
            return await asyncio.to_thread(directory.checked_chunks, digests)

    async def settle(self, sizes: Sizes, *, flush: bool) -> list[str]:
        """Gives those not stored. If there are none, `flush` makes all of them survive a power cut."""
        return await self.absent(sizes)

    @abstractmethod
    async def links(self, digests: Sequence[str]) -> list[str]:
        """URLs at which anyone can read them for a few minutes. Raises an Error if there are none."""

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

    def data(self, namespace: str) -> Blobs:
        """The chunks of its data store, apart from its code, which not all who use these may read."""
        return self.blobs(namespace + DATA_AREA)

    @abstractmethod
    async def namespaces(self) -> list[str]:
        """Those that may have blobs."""

    @abstractmethod
    async def trim_cache(self) -> None: ...
