"""Giving an object to the gateway's store, or to one's own pod. Only the chunks that it lacks travel."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from aiokt.wire.codecs.parts import Buffer
from aiokt.wire.data.batches import a_few_at_once, batches_of
from aiokt.wire.errors import DataStoreError
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.storage.blobs import BlobStore, Operate
from aiokt.wire.storage.listing import CHUNK_BYTES, Listing, Sizes

_ROUNDS = 4  # a gateway that takes over in the middle may want some chunks again


async def upload(
    operate: Operate,
    id: str,
    listing: Listing,
    read_chunk: Callable[[str], Buffer],
    terms: Mapping[str, Any],
    on_progress: Callable[[int], None] = ignore,
) -> None:
    """`read_chunk` runs in threads, and vouches for the hash. `on_progress` hears how many bytes are left."""
    begun = await operate("data.begin", {"id": id, "listing": await asyncio.to_thread(listing.pack), **terms})
    missing, directory = begun["missing"], begun.get("directory")
    # Readers on this machine need not check what was all written just now, so that is worth a chunk more.
    known = sum(listing.sizes.values()) - sum(listing.sizes[digest] for digest in missing)
    if is_all_fresh := bool(listing.codec and missing) and directory is not None and known < CHUNK_BYTES:
        missing = list(listing.sizes)
    left = 0

    def write_in_place(batch: Sizes) -> None:
        BlobStore(directory).add({digest: read_chunk(digest) for digest in batch})

    async def send(batch: Sizes) -> None:
        nonlocal left
        if directory is not None:
            await asyncio.to_thread(write_in_place, batch)
        else:
            chunks = await asyncio.to_thread(lambda: list(map(read_chunk, batch)))
            await operate("data.write", {"id": id, "digests": list(batch), "chunks": chunks})
        on_progress(left := left - sum(batch.values()))

    for _ in range(_ROUNDS):
        lacking = {digest: listing.sizes[digest] for digest in missing}
        on_progress(left := sum(lacking.values()))
        await a_few_at_once(batches_of(lacking), send)
        if not (missing := await operate("data.commit", {"id": id, "checked": is_all_fresh, **terms})):
            return
    raise DataStoreError(f"the store still lacks {len(missing)} chunks that were sent {_ROUNDS} times")
