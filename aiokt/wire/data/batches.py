"""Chunks travel in batches, a few at a time, which bounds the memory of a transfer of any size."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from aiokt.wire.errors import ProtocolError
from aiokt.wire.storage.listing import CHUNK_BYTES, Sizes

T = TypeVar("T")

AT_ONCE = 4
_BATCH_CHUNKS = 500  # whose digests fit in a note


def batches_of(sizes: Mapping[str, int]) -> Iterator[Sizes]:
    batch: Sizes = {}
    room = CHUNK_BYTES
    for digest, size in sizes.items():
        if size > room or len(batch) == _BATCH_CHUNKS:
            yield batch
            batch, room = {}, CHUNK_BYTES
        batch[digest], room = size, room - size
    if batch:
        yield batch


def asked_batch(sizes: Sizes, digests: Iterable[str]) -> Sizes:
    """What a peer asks for. The right to read an object is none to read another's chunks."""
    try:
        batch = {digest: sizes[digest] for digest in digests}
    except (KeyError, TypeError):
        raise ProtocolError("that is not a chunk of this object") from None
    if len(batch) > _BATCH_CHUNKS or sum(batch.values()) > CHUNK_BYTES:
        raise ProtocolError(f"a batch has at most {_BATCH_CHUNKS} chunks, and {CHUNK_BYTES >> 20} MiB")
    return batch


async def a_few_at_once(items: Iterable[T], work: Callable[[T], Awaitable[object]]) -> None:
    """The first error cancels the rest, and is raised as itself."""
    waiting = iter(items)

    async def take_turns() -> None:
        for item in waiting:
            await work(item)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(AT_ONCE):
                tasks.create_task(take_turns())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
