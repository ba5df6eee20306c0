"""The short-lived service that mounts a volume, so that a client can reach its files.

A pod imports it by name from its gateway's aiokt, which may be older or newer than the client's. So it stays
in this module, keeps `receive` and `send`, and a client looks for the other methods before it calls them.
"""

import asyncio
import os
import stat
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from aiokt._resources.copies import list_source, write_copy
from aiokt._resources.trees import Piece, TreeWriter, inside, read_tree
from aiokt._resources.volume import Volume
from aiokt.wire.data.file_reading import LocalFiles
from aiokt.wire.storage.removal import remove_tree


class VolumeFiles:
    """The service. Each instance serves one transfer."""

    def __init__(self, volume: str) -> None:
        self._volume = Volume(volume)
        self._writer: TreeWriter | None = None
        self._listed: LocalFiles | None = None
        self._awaited: dict[str, asyncio.Future[list[bytes]]] = {}  # by a batch's first digest

    def __enter__(self) -> "VolumeFiles":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer:
            self._writer.close()

    def path(self) -> Path:
        return self._volume.path

    def children(self, path: str) -> list[dict[str, Any]]:
        found = self._existing(path)
        if not found.is_dir():
            return [_described(os.path.basename(path), found)]
        return [_described(name, found / name) for name in sorted(os.listdir(found))]

    def remove(self, path: str, recursive: bool) -> None:
        folder, name = os.path.split(path)
        if not os.path.lexists(found := inside(self._volume.path, folder) / name):
            raise self._missing(path)
        if found.is_symlink() or not found.is_dir():
            found.unlink()
        elif recursive or not os.listdir(found):
            remove_tree(found)
        else:
            raise IsADirectoryError(
                f"{path!r} is a folder. Remove all in it with recursive=True, or `kt volumes rm -r`"
            )

    async def listing(self, source: str) -> bytes:
        self._listed = await list_source(await asyncio.to_thread(self._existing, source), self._volume.path)
        return await asyncio.to_thread(self._listed.listing.pack)

    def chunks(self, digests: list[str]) -> list[bytes]:
        assert self._listed is not None
        return list(map(self._listed.read_chunk, digests))

    async def write(self, destination: str, name: str, listing: bytes) -> AsyncIterator[list[str]]:
        """Yields each batch that it lacks, for the caller to `supply`."""
        root, wanted = self._volume.path, asyncio.Queue[list[str] | None]()  # the writer asks a few at once

        def ask(digests: list[str]) -> asyncio.Future[list[bytes]]:
            wanted.put_nowait(digests)
            return self._awaited.setdefault(digests[0], asyncio.Future())

        writing = asyncio.create_task(write_copy(listing, ask, root / destination, name, root))
        writing.add_done_callback(lambda _: wanted.put_nowait(None))
        try:
            while digests := await wanted.get():
                yield digests
            await writing
        finally:
            writing.cancel()
            await asyncio.gather(writing, return_exceptions=True)

    async def supply(self, digests: list[str], chunks: list[bytes]) -> None:
        if not (awaited := self._awaited.pop(digests[0])).done():
            awaited.set_result(chunks)

    def receive(self, destination: str, name: str, batch: list[Piece]) -> None:
        root = self._volume.path
        self._writer = self._writer or TreeWriter(root / destination, name, root)
        self._writer.write(batch)

    def send(self, source: str) -> Iterator[list[Piece]]:
        yield from read_tree(self._existing(source), self._volume.path)

    def _existing(self, path: str) -> Path:
        if not ((found := inside(self._volume.path, path)).is_file() or found.is_dir()):
            raise self._missing(path)
        return found

    def _missing(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self._volume!r} has no file or folder {path!r}")


def _described(name: str, path: Path) -> dict[str, Any]:
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode):
        return {"name": f"{name}/", "is_directory": True, "size": None}
    return {"name": name, "is_directory": False, "size": status.st_size}
