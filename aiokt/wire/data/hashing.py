"""The digests of files' chunks, found by a few threads, in steps that are short enough to be cancelled."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

from aiokt.wire.data.batches import a_few_at_once
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.storage.blobs import stamp_of
from aiokt.wire.storage.listing import CHUNK_BYTES

T = TypeVar("T")
FileStates = Mapping[str, os.stat_result]  # by path

_DIGEST_BYTES = 32
_STEP_BYTES = 8 * CHUNK_BYTES
_LEAST_BYTES = 32 << 10  # what opening a file counts for


class KnownHashes(Protocol):
    """Of files that are as they were when they were last read."""

    def get(self, path: str, status: os.stat_result, /) -> bytes | None: ...
    def put(self, path: str, status: os.stat_result, digests: bytes, /) -> None: ...


def read_at(path: str, offset: int, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


async def finish_in_thread(work: Callable[..., T], *arguments: object) -> T:
    """As `to_thread`, but a cancelled caller waits for the end, so that no file is touched after it left."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.gather(running, return_exceptions=True)


async def hash_chunks(
    files: FileStates, known: KnownHashes | None = None, on_progress: Callable[[int], None] = ignore
) -> dict[str, bytes | OSError | None]:
    """None for a file that changed meanwhile. `on_progress` hears how many bytes are left."""
    outcomes: dict[str, bytes | OSError | None] = {}
    unknown: dict[str, bytearray] = {}
    left = 0

    def look_up() -> int:
        for path, status in files.items():
            if not status.st_size:
                outcomes[path] = b""
            elif known and (digests := known.get(path, status)):
                outcomes[path] = digests
            else:
                unknown[path] = bytearray(-(-status.st_size // CHUNK_BYTES) * _DIGEST_BYTES)
        return sum(files[path].st_size for path in unknown)

    def hash_step(step: list[tuple[str, int]]) -> int:
        for path, offset in step:
            try:
                data = read_at(path, offset, min(CHUNK_BYTES, files[path].st_size - offset))
            except OSError as error:
                outcomes[path] = error
                continue
            at = offset // CHUNK_BYTES * _DIGEST_BYTES
            unknown[path][at : at + _DIGEST_BYTES] = hashlib.sha256(data).digest()
        return sum(min(CHUNK_BYTES, files[path].st_size - offset) for path, offset in step)

    async def take(step: list[tuple[str, int]]) -> None:
        nonlocal left
        done = await asyncio.to_thread(hash_step, step)
        on_progress(left := left - done)

    def confirm() -> None:
        for path in unknown.keys() - outcomes.keys():
            outcomes[path] = digests = bytes(unknown[path]) if _is_as(path, files[path]) else None
            if known and digests:
                known.put(path, files[path], digests)

    on_progress(left := await asyncio.to_thread(look_up))
    await a_few_at_once(_steps((path, files[path].st_size) for path in unknown), take)
    await asyncio.to_thread(confirm)
    return outcomes


def _steps(sizes: Iterator[tuple[str, int]]) -> Iterator[list[tuple[str, int]]]:
    step, room = [], _STEP_BYTES
    for path, size in sizes:
        for offset in range(0, size, CHUNK_BYTES):
            step.append((path, offset))
            if (room := room - max(min(CHUNK_BYTES, size - offset), _LEAST_BYTES)) <= 0:
                yield step
                step, room = [], _STEP_BYTES
    if step:
        yield step


def _is_as(path: str, status: os.stat_result) -> bool:
    try:
        return stamp_of(os.stat(path)) == stamp_of(status)
    except OSError:
        return False
