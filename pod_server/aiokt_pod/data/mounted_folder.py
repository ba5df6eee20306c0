"""One version of a mount, as read-only files. Other pods read their chunks from these, as they arrive."""

import asyncio
import contextlib
import os
import stat
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from aiokt.wire.data.file_writing import draft_of, write_files
from aiokt.wire.data.hashing import finish_in_thread, read_at
from aiokt.wire.storage.blobs import digest_of, stamp_of
from aiokt.wire.storage.listing import ListedItem, Listing, Sizes
from aiokt.wire.storage.removal import remove_tree

ReadChunks = Callable[[Sizes], Awaitable[dict[str, bytes]]]


class MountedFolder:
    def __init__(self, path: Path, version: str) -> None:
        self.path = path
        self.version = version
        self.target = path  # or the file in it, if the mount is one
        self.size = 0
        self._items: list[ListedItem] = []
        self._places: dict[str, tuple[str, int]] = {}  # by digest: a file and an offset
        self._received: set[str] = set()
        self._advanced: asyncio.Event | None = None  # while it is being fetched
        self._sealed_as: int | None = None

    @property
    def is_whole(self) -> bool:
        return self._sealed_as is not None

    def plan(self, packed: bytes, is_file: bool) -> None:
        """Blocks."""
        self._items = list(Listing.parse(packed).items)
        self.target = self.path / self._items[0].path if is_file else self.path
        self.size = sum(each.size for each in self._items)
        for each in self._items:
            file = f"{self.path}/{each.path}"
            self._places |= {digest: (file, offset) for digest, offset, _ in each.chunks()}
        remove_tree(self.path)  # an earlier run of this pod may have left it

    async def fetch(self, read: ReadChunks, on_progress: Callable[[int], None]) -> None:
        """Goes on from where an earlier try ended."""

        def advance(left: int) -> None:
            self._wake(asyncio.Event())
            on_progress(left)

        self._advanced, supply = asyncio.Event(), _NotingSupply(read, self._received)
        try:
            await write_files(self.path, [(self._items, supply)], on_progress=advance)
            await finish_in_thread(self._seal)
        finally:
            self._received = set()
            self._wake(None)

    async def read(self, batch: Sizes, may_wait: bool) -> list[bytes] | None:
        """For another pod. None if these chunks are not here, nor on their way."""
        while all(digest in self._places for digest in batch):
            advanced = self._advanced
            may_be_here = advanced is None or self._received.issuperset(batch)
            if may_be_here and len(chunks := await asyncio.to_thread(self.chunks, batch)) == len(batch):
                return list(chunks.values())
            if advanced is None or not may_wait:
                break
            await advanced.wait()
        return None

    def chunks(self, batch: Sizes) -> dict[str, bytes]:
        """Those that it has undamaged. Blocks."""
        found = {}
        for digest, size in batch.items():
            if digest in self._places:
                file, offset = self._places[digest]
                for path in [file] if self.is_whole else [draft_of(file), file]:
                    with contextlib.suppress(OSError):
                        if digest_of(data := read_at(path, offset, size)) == digest:
                            found[digest] = data
                            break
        return found

    def is_untouched(self) -> bool:
        """Modes stop neither root nor the files' owner. Blocks."""
        try:
            return self._fingerprint() == self._sealed_as
        except OSError:
            return False

    def _wake(self, next_event: asyncio.Event | None) -> None:
        if self._advanced is not None:
            self._advanced.set()
        self._advanced = next_event

    def _seal(self) -> None:
        for path, status in self._entries():
            if not stat.S_ISLNK(status.st_mode):
                os.chmod(path, stat.S_IMODE(status.st_mode) & ~0o222)
        self._sealed_as = self._fingerprint()

    def _fingerprint(self) -> int:
        return sum(hash((path, stamp_of(status))) for path, status in self._entries())

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        yield str(self.path), os.lstat(self.path)
        for parent, folders, files in os.walk(self.path):
            for name in *folders, *files:
                yield (path := f"{parent}/{name}"), os.lstat(path)


class _NotingSupply:
    def __init__(self, read: ReadChunks, received: set[str]) -> None:
        self._read = read
        self._received = received

    async def read(self, batch: Sizes) -> dict[str, bytes]:
        chunks = await self._read(batch)
        self._received.update(chunks)
        return chunks
