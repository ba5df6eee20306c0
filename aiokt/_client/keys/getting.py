"""Getting: the transfer's lease holds one version of a key, whatever is put meanwhile."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from aiokt._client.console.transfers import TransferProgress
from aiokt._client.data.access import open_object
from aiokt._client.data.values import load_value
from aiokt._client.keys.transfer import Transfer, absolute, check_window
from aiokt._client.keys.window import BroadcastWindow
from aiokt.wire.codecs import Payload, cuda, dataclass_codec, decode
from aiokt.wire.codecs.in_place import fill_in_place
from aiokt.wire.codecs.parts import size_of
from aiokt.wire.data.batches import a_few_at_once
from aiokt.wire.data.file_writing import ItemSource, write_files
from aiokt.wire.data.hashing import finish_in_thread
from aiokt.wire.data.selection import items_of
from aiokt.wire.errors import DataLost, DataStoreError
from aiokt.wire.schema.keys import KeyPart


async def get_all(
    transfer: Transfer, pairs: Sequence[tuple[str, Any]], window: BroadcastWindow | None
) -> None:
    check_window(window)
    folders = [None if transfer.is_value(dest) else absolute(dest, "dest") for _, dest in pairs]
    keys = [key for (key, _), folder in zip(pairs, folders, strict=True) if folder is None]
    ids = {}
    if window and keys:
        ids = dict(zip(keys, await transfer.meet(window, keys, is_reader=True), strict=True))
    for (key, dest), folder in zip(pairs, folders, strict=True):
        with TransferProgress(f"get {key}", verbose=transfer.verbose) as progress, _naming(key):
            if folder is None:
                await _fill(transfer, ids.get(key) or await _id_of_value(transfer, key), dest, progress)
            else:
                await _write(transfer, key, folder, progress)


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except DataLost as error:
        raise DataLost(f"the key {key!r} cannot be read whole, so put it again: {error}") from None


async def _parts(transfer: Transfer, key: str) -> list[KeyPart]:
    answer = await transfer.access.gateway("keys.open", {"key": key, "owner": transfer.owner})
    return dataclass_codec.load(list[KeyPart], answer, strict=False)


async def _id_of_value(transfer: Transfer, key: str) -> str:
    part, *_ = await _parts(transfer, key)
    if (part.key, part.kind) != (key, "value"):
        raise DataStoreError(f"the key {key!r} is a file or a folder, so `dest` must be a folder's path")
    return part.id


async def _fill(transfer: Transfer, id: str, dest: Any, progress: TransferProgress) -> None:
    def fill(payload: Payload) -> None:
        with cuda.left_on_cpu():
            fill_in_place(dest, decode(payload, "msgpack"))

    payload, codec = await load_value(transfer.access, id, progress.step("fetched"))
    if codec != "msgpack":
        raise DataStoreError(f"the key holds a value in {codec!r:.40}, which kt.put does not write")
    await finish_in_thread(fill, payload)
    progress.size = size_of(payload)


async def _write(transfer: Transfer, key: str, folder: str, progress: TransferProgress) -> None:
    sources: list[ItemSource] = []
    top = None if transfer.contents else key.rpartition("/")[2] + "/"

    def excludes(path: str) -> bool:
        return path != top and transfer.excludes(path)

    async def open_part(part: KeyPart) -> None:
        _, listing, reader = await open_object(operate, part.id)
        options: dict[str, Any] = {"contents": transfer.contents, "excludes": transfer.filters and excludes}
        sources.append((await asyncio.to_thread(items_of, part, listing, key, **options), reader))

    parts = await _parts(transfer, key)
    async with transfer.access.nearest() as operate, transfer.known_hashes(folder, key) as known:
        await a_few_at_once(parts, open_part)
        fetched = progress.step("fetched")
        await write_files(folder, sources, force=transfer.force, known=known, on_progress=fetched)
    progress.size = sum(item.size for items, _ in sources for item in items)
