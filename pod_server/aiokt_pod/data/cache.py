"""The chunks on a pod's disk, within a limit. Those that were used longest ago go first."""

import asyncio
import contextlib
import shutil
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from aiokt.wire.errors import LimitExceeded
from aiokt.wire.schema.quantities import parse_quantity
from aiokt.wire.schema.spec import PodSpec
from aiokt.wire.storage.blobs import BlobStore
from aiokt.wire.storage.listing import Sizes
from aiokt.wire.storage.removal import remove_tree

LIMIT_VARIABLE = "AIOKT_DATA_CACHE"


class ChunkCache:
    def __init__(self, directory: Path, pod_name: str) -> None:
        self.directory = directory
        self.store = BlobStore(directory, durable=False)
        self.present: set[str] = set()
        self.spec = PodSpec()
        self._pod_name = pod_name
        self._limit: int | None = None
        self._reserved: OrderedDict[str, int] = OrderedDict()
        self._used = 0
        self._protected: Counter[str] = Counter()
        self._changing = asyncio.Lock()

    def protect(self, digests: Iterable[str]) -> None:
        self._protected.update(iter(digests))

    def unprotect(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._protected[digest] -= 1
            if not self._protected[digest]:
                del self._protected[digest]

    @contextlib.contextmanager
    def protecting(self, digests: Collection[str]) -> Iterator[None]:
        self.protect(digests)
        try:
            yield
        finally:
            self.unprotect(digests)

    async def reserve(self, sizes: Sizes) -> None:
        """Make room for these chunks, which must be protected."""
        async with self._changing:
            if self._limit is None:
                self._limit = await asyncio.to_thread(self._begin)
            needed = sum(size for digest, size in sizes.items() if digest not in self._reserved)
            excess, victims = self._used + needed - self._limit, []
            for digest, size in self._reserved.items() if excess > 0 else ():
                if digest not in self._protected:
                    victims.append(digest)
                    if (excess := excess - size) <= 0:
                        break
            if excess > 0:
                raise self._refusal(needed, self._limit)
            await self._remove(victims)
            self._used += needed
            for digest, size in sizes.items():
                self._reserved[digest] = size
                self._reserved.move_to_end(digest)

    async def discard(self, digests: Iterable[str]) -> None:
        async with self._changing:
            await self._remove(
                [each for each in digests if each in self._reserved and each not in self._protected]
            )

    async def _remove(self, digests: list[str]) -> None:
        self._used -= sum(map(self._reserved.pop, digests))
        self.present.difference_update(digests)
        if digests:
            removing = asyncio.ensure_future(asyncio.to_thread(self.store.remove, digests))
            try:
                await asyncio.shield(removing)
            finally:  # or it might remove a chunk that has been written again since
                await asyncio.wait([removing])

    def _begin(self) -> int:
        remove_tree(self.directory)  # an earlier run of this pod has left it
        self.directory.mkdir(mode=0o700, parents=True)
        if (given := self.spec.env.get(LIMIT_VARIABLE)) is not None:
            try:
                return int(parse_quantity(given))
            except ValueError as error:
                raise ValueError(f"{LIMIT_VARIABLE}: {error}") from None
        free = shutil.disk_usage(self.directory).free
        return int(min(free, parse_quantity(self.spec.disk_size) if self.spec.disk_size else free) / 2)

    def _refusal(self, needed: int, limit: int) -> LimitExceeded:
        return LimitExceeded(
            f"{self._pod_name} has room for {limit / 2**20:,.0f} MiB of data, and {needed / 2**20:,.0f} "
            "MiB more do not fit beside what it has made or is using. Delete refs that are no longer needed, "
            f"or raise Compute(disk_size=) or the service's variable {LIMIT_VARIABLE}"
        )
