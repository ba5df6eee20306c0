"""A pod passes a mount on while it is still fetching it."""

import asyncio

import pytest

from aiokt.wire.errors import DataLost
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.listing import CHUNK_BYTES, ListedItem, Listing
from aiokt.wire.storage.removal import remove_tree
from aiokt_pod.data.mounted_folder import MountedFolder

pytestmark = pytest.mark.anyio

CHUNKS = {digest_of(data): data for data in (b"a" * CHUNK_BYTES, b"b")}
FIRST, LAST = ({digest: len(data)} for digest, data in CHUNKS.items())


async def test_a_child_gets_each_chunk_as_it_arrives_and_is_let_go_if_the_fetch_fails(tmp_path):
    folder, asked = MountedFolder(tmp_path / "mount", "v"), []
    folder.plan(Listing([ListedItem("file", CHUNK_BYTES + 1, bytes.fromhex("".join(CHUNKS)))]).pack(), True)
    begun, broken = asyncio.Event(), asyncio.Event()

    async def read(batch):
        asked.append(batch)
        begun.set()
        if batch == LAST and not broken.is_set():
            await broken.wait()
            raise DataLost("its parent is gone")
        return {digest: CHUNKS[digest] for digest in batch}

    fetching = asyncio.create_task(folder.fetch(read, lambda left: None))
    await begun.wait()
    waiting = asyncio.create_task(folder.read(LAST, True))
    assert await folder.read(FIRST, True) == [b"a" * CHUNK_BYTES]
    assert await folder.read(LAST, False) is None
    assert not waiting.done()
    broken.set()
    assert await waiting is None
    with pytest.raises(DataLost):
        await fetching

    asked.clear()
    await folder.fetch(read, lambda left: None)
    assert (asked, folder.target.read_bytes()) == ([LAST], b"".join(CHUNKS.values()))
    assert await folder.read(LAST, False) == [b"b"]
    remove_tree(folder.path)
