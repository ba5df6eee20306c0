"""A file or folder going into a volume or out of it, as a listing. Both ends of a transfer use this.

Unlike with keys, links are followed at both ends, within a boundary.
"""

import asyncio
import contextlib
import errno
import os
import stat
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiokt._resources.trees import inside
from aiokt.wire.data.file_reading import LocalFiles, list_files
from aiokt.wire.data.file_writing import write_files
from aiokt.wire.data.hashing import KnownHashes
from aiokt.wire.data.reading import checked_batch
from aiokt.wire.storage.listing import ListedItem, Listing, Sizes

_TOP = "copy"  # the listed path of what is sent


async def list_source(
    source: Path, boundary: Path | None = None, known: KnownHashes | None = None
) -> LocalFiles:
    def follows(link: str) -> bool:
        return os.path.exists(inside(boundary, link) if boundary else link)

    return await list_files({_TOP: str(source)}, follows=follows, known=known)


async def write_copy(
    packed: bytes,
    ask: Callable[[list[str]], Awaitable[Any]],
    destination: Path,
    name: str,
    boundary: Path | None = None,
    known: KnownHashes | None = None,
) -> Path:
    """`ask` is for the chunks that are not there yet. A lone file goes under `name` into a folder."""
    destination, places = await asyncio.to_thread(_places, packed, destination, name, boundary)
    await write_files(*await asyncio.to_thread(_under_one_folder, places, _OtherEnd(ask)), known=known)
    return destination


@dataclass
class _OtherEnd:
    ask: Callable[[list[str]], Awaitable[Any]]

    async def read(self, batch: Sizes) -> dict[str, bytes]:
        return await asyncio.to_thread(checked_batch, batch, await self.ask(list(batch)))


def _places(
    packed: bytes, destination: Path, name: str, boundary: Path | None
) -> tuple[Path, dict[str, ListedItem]]:
    places = {}
    for item in Listing.parse(packed).items:
        if item.path == _TOP and item.kind != "folder" and destination.is_dir():
            destination /= name
        place = inside(boundary or destination, destination / item.path.partition("/")[2])
        with contextlib.suppress(FileNotFoundError):
            if (is_folder := stat.S_ISDIR(place.stat().st_mode)) != (item.kind == "folder"):
                number = errno.EISDIR if is_folder else errno.ENOTDIR
                raise OSError(number, os.strerror(number), str(place))
        places[str(place)] = item
    return destination, places


def _under_one_folder(
    places: dict[str, ListedItem], other_end: _OtherEnd
) -> tuple[str, list[tuple[list[ListedItem], _OtherEnd]]]:
    root = os.path.commonpath(
        {place if item.kind == "folder" else os.path.dirname(place) for place, item in places.items()}
    )
    items = [item._replace(path=place[len(root) :].lstrip("/")) for place, item in places.items()]
    return root, [([item for item in items if item.path], other_end)]
