"""Files and folders on this machine, as a listing whose chunks `upload` can read."""

import asyncio
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from aiokt.wire.data.hashing import KnownHashes, hash_chunks, read_at
from aiokt.wire.errors import DataStoreError
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.listing import DRAFT_SUFFIX, ListedItem, Listing, check_size, stays_inside

# Whether to leave out a listed path, with all below it. A folder's ends in a slash.
Excludes = Callable[[str], bool]


@dataclass(frozen=True)
class LocalFiles:
    listing: Listing
    _places: Mapping[str, tuple[str, int, int]]  # by digest: a file, an offset and a size

    def read_chunk(self, digest: str) -> bytes:
        path, offset, size = self._places[digest]
        try:
            data = read_at(path, offset, size)
        except OSError as error:
            raise _unreadable(path, error) from error
        if digest_of(data) != digest:
            raise _changed(path)
        return data


async def list_files(
    sources: Mapping[str, str],
    *,
    excludes: Excludes = lambda path: False,
    follows: Callable[[str], bool] | None = None,
    known: KnownHashes | None = None,
    on_progress: Callable[[int], None] = ignore,
) -> LocalFiles:
    """`sources` gives the file or folder for each listed path. A folder's entries go at the top under "".

    A link that stays inside its source is listed as one, and any other is followed. With `follows`, each is
    followed if that says so of its path, or else left out, as pipes, sockets and devices are.
    `on_progress` hears how many bytes are left to hash.
    """
    walk = _Walk(excludes, follows)
    for name, path in sources.items():
        await asyncio.to_thread(walk.add_source, name, path)
    hashed = await hash_chunks(walk.states, known, on_progress)

    def finish() -> LocalFiles:
        items, places = walk.others, {}
        for name, path in walk.files.items():
            if not isinstance(digests := hashed[path], bytes):
                raise _changed(path) if digests is None else _unreadable(path, digests)
            status = walk.states[path]
            item = ListedItem(name, status.st_size, digests, "file", "", status.st_mtime_ns)
            items.append(item._replace(kind="executable") if status.st_mode & 0o100 else item)
            for digest, offset, size in item.chunks():
                places[digest] = path, offset, size
        listing = Listing(sorted(items))
        listing.sizes  # noqa: B018  (in this thread)
        return LocalFiles(listing, places)

    return await asyncio.to_thread(finish)


class _Walk:
    def __init__(self, excludes: Excludes, follows: Callable[[str], bool] | None) -> None:
        self.files: dict[str, str] = {}  # by listed path
        self.states: dict[str, os.stat_result] = {}
        self.others: list[ListedItem] = []
        self._excludes = excludes
        self._follows = follows

    def add_source(self, name: str, path: str) -> None:
        try:
            self._add(name, path, os.stat(path), ())
        except OSError as error:
            raise _unreadable(error.filename, error) from error

    def _add(self, name: str, path: str, status: os.stat_result, trail: tuple[str, ...]) -> None:
        """`trail` has the real path of each folder from the source down to this one's."""
        is_folder = stat.S_ISDIR(status.st_mode)
        if name and self._excludes(f"{name}/" if is_folder else name):
            return
        if is_folder:
            self._add_folder(name, path, trail)
        elif stat.S_ISREG(status.st_mode):
            self.files[name], self.states[path] = path, status
        elif stat.S_ISLNK(status.st_mode):
            if not self._follows and stays_inside(target := os.readlink(path), len(trail) - 1):
                self.others.append(ListedItem(name, kind="link", target=target))
            elif not self._follows or self._follows(path):
                self._add(name, path, os.stat(path), trail)
        check_size(len(self.files) + len(self.others), 0)

    def _add_folder(self, name: str, path: str, trail: tuple[str, ...]) -> None:
        real = os.path.realpath(path)
        if any(f"{visited}/".startswith(real.rstrip("/") + "/") for visited in trail):
            return  # a link has led in a circle
        before, trail = len(self.files) + len(self.others), (*trail, real)
        for child in os.listdir(path):
            if not child.endswith(DRAFT_SUFFIX):
                try:
                    status = os.lstat(inner := os.path.join(path, child))
                except FileNotFoundError:
                    continue
                self._add(f"{name}/{child}" if name else child, inner, status, trail)
        if name and len(self.files) + len(self.others) == before:
            self.others.append(ListedItem(name, kind="folder"))


def _changed(path: str) -> DataStoreError:
    return DataStoreError(
        f"{path} changed while it was being sent. Try again once it is written, or leave it out"
    )


def _unreadable(path: str, error: OSError) -> DataStoreError:
    is_missing = isinstance(error, FileNotFoundError)
    why = "it is a link that leads nowhere" if os.path.islink(path) and is_missing else error.strerror
    return DataStoreError(f"cannot send {path}: {why}. Make it readable, or leave it out")
