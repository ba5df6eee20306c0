"""Hashing files, but not again while their size, times and inode stay the same."""

import contextlib
import functools
import json
import os
import time
from pathlib import Path

from aiokt._code.scan import Files, unreadable
from aiokt._config import config
from aiokt.wire.storage.atomic import write_atomically
from aiokt.wire.storage.blobs import digest_of, digest_of_file
from aiokt.wire.storage.manifest import Entry

FORMAT_VERSION = 1
_MAX_CACHED_ROOTS = 64
_SECOND = 1_000_000_000


def hash_files(root: Path, files: Files) -> list[Entry]:
    cache = config.home / "hashes" / f"{digest_of(os.fsencode(root))[:32]}.json"
    known = _load(cache)
    learned = {}
    entries = []
    for path, status in files.items():
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        known_stamp, _, digest = known.get(path, "").partition("=")
        if known_stamp != stamp:
            settled = _has_settled(status)
            try:
                digest = digest_of_file(f"{root}/{path}")
            except FileNotFoundError:
                continue
            except OSError as error:
                raise unreadable(error) from error
            if settled:
                learned[path] = f"{stamp}={digest}"
        entries.append(Entry(path, digest, status.st_size, bool(status.st_mode & 0o100)))
    if learned:
        known.update(learned)
        _save(cache, known.copy(), files)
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


def _save(cache: Path, known: dict[str, str], files: Files) -> None:
    # Scripts in one folder share a root and send different files, so absent ones are dropped only in bulk.
    if len(known) > 2 * len(files) + 1000:
        known = {path: known[path] for path in known.keys() & files.keys()}
    with contextlib.suppress(OSError):
        config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(
            cache, json.dumps({"version": FORMAT_VERSION, "files": known}).encode(), durable=False
        )
        if len(caches := list(cache.parent.iterdir())) > _MAX_CACHED_ROOTS:
            for old in sorted(caches, key=os.path.getmtime)[: -_MAX_CACHED_ROOTS // 2]:
                old.unlink()
