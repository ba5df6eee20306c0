"""Blobs of the bucket that a gateway has on its own disk, and which of them go when there are too many."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from aiokt.wire.storage.blobs import BlobStore

LIMIT = 2 << 30  # on top of which comes what is in use
_IN_USE_FOR = 60.0  # after a piece was written or read, since the next may follow
_ABANDONED_AFTER = 3600.0
_BLOCK = 4096  # the least that a file takes


class DiskCache:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._held: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def directory(self, namespace: str) -> BlobStore:
        return BlobStore(self._root / namespace)

    @contextlib.contextmanager
    def holding(self, namespace: str, digests: Collection[str]) -> Iterator[None]:
        """Those that are written or asked after with `missing` in the block stay until its end."""
        held = Counter(set(digests))
        self._held[namespace] += held
        try:
            yield
        finally:
            self._held[namespace] -= held

    async def trim(self) -> None:
        held = {namespace: set(digests) for namespace, digests in self._held.items()}
        await asyncio.to_thread(self._trim, held, time.time() - _IN_USE_FOR)

    def _trim(self, held: dict[str, set[str]], idle_since: float) -> None:
        files = []
        for path in self._root.glob("*/*/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, max(status.st_size, _BLOCK), path))
        room, surplus = LIMIT, set()
        for used, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0 or (path.parent.name == "partial" and used < idle_since - _ABANDONED_AFTER):
                surplus.add(path)
        for directory in {path.parent.parent for path in surplus}:
            keep = {
                path.name for _, _, path in files if path not in surplus and path.parent.parent == directory
            }
            BlobStore(directory).collect(keep | held.get(directory.name, set()), time.time() - idle_since)
