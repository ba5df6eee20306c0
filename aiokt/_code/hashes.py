"""Hashing files, but not again while their size, times and inode stay the same."""

import asyncio
import contextlib
import functools
import json
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

from aiokt._code.scan import Files, unreadable
from aiokt._config import config
from aiokt.wire.data.hashing import finish_in_thread
from aiokt.wire.storage.atomic import write_atomically
from aiokt.wire.storage.blobs import digest_of, digest_of_file, stamp_of
from aiokt.wire.storage.manifest import Entry

FORMAT_VERSION = 1
_MAX_CACHED_ROOTS = 64
_BYTES_PER_OPEN, _BYTES_PER_ROW = 20_000, 100  # costs, as the bytes that could be hashed for them
_SECOND = 1_000_000_000


class HashCache:
    """Of the files that one `name` stands for. Its methods block."""

    def __init__(self, folder: str, name: str, *, is_trusted: bool = True) -> None:
        self._file = config.home / folder / f"{digest_of(os.fsencode(name))[:32]}.json"
        self._known = _load(self._file)
        self._is_trusted = is_trusted
        self._asked: set[str] = set()
        self._settled: set[str] = set()
        self._learned: dict[str, str] = {}
        self._cost_of_learning = 0

    def get(self, path: str, status: os.stat_result) -> bytes | None:
        self._asked.add(path)
        stamp, _, digests = self._known.get(path, "").partition("=")
        if self._is_trusted and stamp == stamp_of(status):
            with contextlib.suppress(ValueError):
                return bytes.fromhex(digests)
        if _has_settled(status):
            self._settled.add(path)
        return None

    def put(self, path: str, status: os.stat_result, digests: bytes) -> None:
        """Of a file that was read after `get` had failed."""
        if path in self._settled:
            self._learned[path] = f"{stamp_of(status)}={digests.hex()}"
            self._cost_of_learning += status.st_size + _BYTES_PER_OPEN

    def save(self) -> None:
        """The next process finds what is not saved again, until that costs more than to save."""
        self._known.update(self._learned)
        if self._cost_of_learning > _BYTES_PER_ROW * len(self._known):
            _save(self._file, self._known.copy(), self._asked)


@contextlib.asynccontextmanager
async def known_chunk_hashes(*paths: str, is_trusted: bool = True) -> AsyncIterator[HashCache]:
    cache = await asyncio.to_thread(HashCache, "chunk-hashes", "\0".join(paths), is_trusted=is_trusted)
    try:
        yield cache
    finally:
        await finish_in_thread(cache.save)


def hash_files(root: Path, files: Files) -> list[Entry]:
    cache = HashCache("hashes", os.fspath(root))
    entries = []
    for path, status in files.items():
        if (digest := cache.get(path, status)) is None:
            try:
                digest = bytes.fromhex(digest_of_file(f"{root}/{path}"))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise unreadable(error) from error
            cache.put(path, status, digest)
        entries.append(Entry(path, digest.hex(), status.st_size, bool(status.st_mode & 0o100)))
    cache.save()
    return entries


def _has_settled(status: os.stat_result) -> bool:
    """Whether the file system's clock has ticked since the last change, so that the next one will show."""
    changed = max(status.st_mtime_ns, status.st_ctime_ns)
    tick = _SECOND // 20 if status.st_ctime_ns % (_SECOND // 100) else 2 * _SECOND
    return time.time_ns() - changed > tick


@functools.lru_cache(maxsize=8)
def _load(cache: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError):  # it is only a cache
        match json.loads(cache.read_bytes()):
            case {"version": version, "files": dict(files)} if version == FORMAT_VERSION:
                return {path: row for path, row in files.items() if isinstance(row, str)}
    return {}


def _save(cache: Path, known: dict[str, str], files: set[str]) -> None:
    # Scripts in one folder share a root and send different files, so absent ones are dropped only in bulk.
    if len(known) > 2 * len(files) + 1000:
        known = {path: known[path] for path in known.keys() & files}
    with contextlib.suppress(OSError):
        config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(
            cache, json.dumps({"version": FORMAT_VERSION, "files": known}).encode(), durable=False
        )
        if len(caches := list(cache.parent.iterdir())) > _MAX_CACHED_ROOTS:
            for old in sorted(caches, key=os.path.getmtime)[: -_MAX_CACHED_ROOTS // 2]:
                old.unlink()
