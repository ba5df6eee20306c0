"""The cache: a directory for each step, named by the hash of that step and all before it.

A virtual environment cannot be moved, so a layer is made in place, under a lock, and marked once whole.
A process keeps a shared lock on the mark of each layer that it has used, which spares it from `collect`.
"""

import asyncio
import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

from aiokt.wire.storage.atomic import write_atomically

P = ParamSpec("P")
T = TypeVar("T")

_FORMAT = "v1"
_MARK = "complete"
_LOCK_RETRY_SECONDS = 0.05
_KEPT_SECONDS = 7 * 86400

_held: dict[Path, BinaryIO] = {}


def layer_path(cache: Path, key: str) -> Path:
    return cache.absolute() / _FORMAT / key[:24]


@contextlib.asynccontextmanager
async def making(layer: Path, on_wait: Callable[[], None]) -> AsyncIterator[bool]:
    """Gives False if the layer is whole. Else the block fills it, and if that fails it is removed."""
    if await in_thread(_hold, layer):
        yield False
        return
    await in_thread(layer.parent.mkdir, 0o700, parents=True, exist_ok=True)
    with await in_thread(open, layer.with_suffix(".lock"), "ab") as lock:
        # A thread that waited in flock could not be cancelled.
        if not _try_lock(lock.fileno()):
            on_wait()
            while not _try_lock(lock.fileno()):  # noqa: ASYNC110
                await asyncio.sleep(_LOCK_RETRY_SECONDS)
        if await in_thread(_hold, layer):
            yield False
            return
        try:
            await in_thread(shutil.rmtree, layer, ignore_errors=True)
            await in_thread(layer.mkdir, exist_ok=True)
            yield True
            await in_thread(write_atomically, layer / _MARK, b"")
            await in_thread(_hold, layer)
        except BaseException:
            await in_thread(_discard, layer)
            raise
    await in_thread(_collect, layer.parent)


def _hold(layer: Path) -> bool:
    """Whether the layer is whole. If so, it stays for as long as this process does."""
    try:
        mark = open(layer / _MARK, "rb")  # noqa: SIM115
    except FileNotFoundError:
        return False
    fcntl.flock(mark, fcntl.LOCK_SH)
    try:
        os.utime(layer / _MARK)
    except FileNotFoundError:  # collected meanwhile
        mark.close()
        return False
    earlier, _held[layer] = _held.get(layer), mark
    if earlier:
        earlier.close()
    return True


def _collect(directory: Path) -> None:
    """Remove the layers that no process holds, and that none has asked for in a long time."""
    for path in list(directory.glob(f"*/{_MARK}")):
        with contextlib.suppress(OSError), open(path, "rb") as mark:
            is_stale = path.stat().st_mtime < time.time() - _KEPT_SECONDS
            with open(path.parent.with_suffix(".lock"), "ab") as lock:
                if is_stale and _try_lock(lock.fileno()) and _try_lock(mark.fileno()):
                    path.unlink()
                    shutil.rmtree(path.parent)


def _discard(layer: Path) -> None:
    if not (layer / _MARK).exists():  # once marked, another pod may be using it
        shutil.rmtree(layer, ignore_errors=True)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancelled caller waits, and keeps its lock while the thread writes."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *args, **kwargs))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise
