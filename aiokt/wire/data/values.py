"""An encoded value as an object of the store, and back."""

import asyncio
import hashlib
import mmap
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from aiokt.wire.codecs.parts import Buffer, Payload
from aiokt.wire.data.batches import a_few_at_once, batches_of
from aiokt.wire.data.reading import ChunkReader
from aiokt.wire.data.upload import upload
from aiokt.wire.host.shared_memory import map_side_by_side
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.storage.blobs import BlobStore, Operate
from aiokt.wire.storage.listing import CHUNK_BYTES, ListedItem, Listing, Sizes


async def listing_of(payload: Payload, codec: str) -> tuple[Listing, dict[str, memoryview]]:
    """With its chunks, which are views of the payload."""
    parts = [memoryview(part) for part in ([payload] if isinstance(payload, bytes) else payload)]
    pieces = [[part[at : at + CHUNK_BYTES] for at in range(0, len(part), CHUNK_BYTES)] for part in parts]
    digests: dict[int, bytes] = {}

    def hash_piece(piece: memoryview) -> None:
        digests[id(piece)] = hashlib.sha256(piece).digest()

    every_piece = [piece for each in pieces for piece in each]
    await a_few_at_once(every_piece, lambda piece: asyncio.to_thread(hash_piece, piece))
    items = [
        ListedItem(str(number), len(part), b"".join(digests[id(piece)] for piece in pieces[number]))
        for number, part in enumerate(parts)
    ]
    return Listing(items, codec), {digests[id(piece)].hex(): piece for piece in every_piece}


async def upload_value(
    operate: Operate, id: str, payload: Payload, codec: str, terms: Mapping[str, Any]
) -> Listing:
    listing, chunks = await listing_of(payload, codec)
    await upload(operate, id, listing, chunks.__getitem__, terms)
    return listing


def map_payload(listing: Listing, directory: BlobStore) -> Payload:
    """All who map it share one copy, until they write to it. Blocks, and may raise FileNotFoundError."""
    parts: list[Buffer] = [
        map_side_by_side([(directory.path(digest), size) for digest, _, size in item.chunks()])
        for item in listing.items
    ]
    return _payload(parts)


async def read_payload(
    listing: Listing, reader: ChunkReader, on_progress: Callable[[int], None] = ignore
) -> Payload:
    """`on_progress` hears how many bytes are left."""
    left = sum(listing.sizes.values())
    parts = [
        memoryview(mmap.mmap(-1, item.size, mmap.MAP_PRIVATE) if item.size else b"") for item in listing.items
    ]
    places = defaultdict(list)
    for part, item in zip(parts, listing.items, strict=True):
        for digest, offset, size in item.chunks():
            places[digest].append(part[offset : offset + size])

    def fill(chunks: dict[str, bytes]) -> None:
        for digest, data in chunks.items():
            for place in places[digest]:
                place[:] = data

    async def read(batch: Sizes) -> None:
        nonlocal left
        await asyncio.to_thread(fill, await reader.read(batch))
        on_progress(left := left - sum(batch.values()))

    on_progress(left)
    await a_few_at_once(batches_of(listing.sizes), read)
    return await asyncio.to_thread(_payload, list(parts))


def _payload(parts: list[Buffer]) -> Payload:
    return bytes(parts[0]) if len(parts) == 1 else parts
