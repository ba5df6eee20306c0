"""A function and its project as an object of the data store, for a pool to run."""

import asyncio
import contextlib
import contextvars
import json
import os
import weakref
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from aiokt import _blocking
from aiokt._client.connection.repeating import SessionSource
from aiokt._client.data.access import DataAccess
from aiokt._client.data.leases import delete_early, owner_for
from aiokt._code import Package
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.data.file_reading import LocalFiles
from aiokt.wire.data.hashing import read_at
from aiokt.wire.data.upload import upload
from aiokt.wire.errors import DataLost
from aiokt.wire.schema import pools
from aiokt.wire.schema.data import new_object_id
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.listing import CHUNK_BYTES, ListedItem, Listing
from aiokt.wire.storage.manifest import Entry, parse_manifest


@dataclass(eq=False)
class Snapshot:
    """It stays in the store for as long as this object lives, or a job, batch or schedule needs it."""

    name: pools.SnapshotName


_sent: weakref.WeakValueDictionary[object, Snapshot] = weakref.WeakValueDictionary()
_latest: deque[Snapshot] = deque(maxlen=4)  # so that `pool.fn(f)` in a loop sends nothing again
os.register_at_fork(after_in_child=_sent.clear)


async def send(package: Package, client: SessionSource, namespace: str) -> Snapshot:
    files = await asyncio.to_thread(_Files, package)
    access, owner = DataAccess(namespace, client), owner_for(client, namespace)
    if (snapshot := _sent.get((owner, files.digest))) is None:
        snapshot = Snapshot(pools.SnapshotName(new_object_id(), files.digest))
        weakref.finalize(snapshot, _delete_soon, owner, snapshot.name.id, os.getpid()).atexit = False
        _latest.append(snapshot)
    else:
        with contextlib.suppress(DataLost):  # as after a laptop's sleep, which its lease does not outlast
            if not await access.gateway("data.commit", {"id": snapshot.name.id, "owner": owner}):
                return snapshot
    await upload(access.gateway, snapshot.name.id, files.listing, files.read_chunk, {"owner": owner})
    _sent[owner, files.digest] = snapshot
    return snapshot


def _delete_soon(owner: str, id: str, sender: int) -> None:
    if os.getpid() == sender:
        loop = _blocking.background_loop()
        contextvars.Context().run(asyncio.run_coroutine_threadsafe, delete_early(owner, id), loop)


class _Files:
    """Making one blocks."""

    def __init__(self, package: Package) -> None:
        code, self._made = package.code, dict[str, bytes]()
        self._places: dict[str, tuple[str, int, int]] = {}
        description = json.dumps(dataclass_codec.dump(replace(code, manifest=None))).encode()
        items = [self._made_item(pools.DESCRIPTION, description)]
        for digest in filter(None, (code.target.pickled, code.argv)):
            items.append(self._made_item(f"{pools.BLOBS}/{digest}", _bytes_of(package, digest)))
        for entry in parse_manifest(_bytes_of(package, code.manifest)) if code.manifest else ():
            path, source = f"{pools.PROJECT}/{entry.path}", package.blobs[entry.digest]
            if isinstance(source, bytes):
                item = self._made_item(path, source)
            else:
                item = self._file_item(path, str(source), entry)
            items.append(item._replace(kind="executable") if entry.executable else item)
        self.listing = Listing(items)
        self.digest = digest_of(self.listing.pack())[:32]
        self._files = LocalFiles(self.listing, self._places)

    def read_chunk(self, digest: str) -> bytes:
        return self._made.get(digest) or self._files.read_chunk(digest)

    def _made_item(self, path: str, data: bytes) -> ListedItem:
        chunks = [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]
        digests = list(map(digest_of, chunks))
        self._made.update(zip(digests, chunks, strict=True))
        return ListedItem(path, len(data), bytes.fromhex("".join(digests)))

    def _file_item(self, path: str, file: str, entry: Entry) -> ListedItem:
        offsets = range(0, entry.size, CHUNK_BYTES)
        is_one_chunk = len(offsets) == 1  # and so is hashed already
        digests = [
            entry.digest if is_one_chunk else digest_of(read_at(file, at, CHUNK_BYTES)) for at in offsets
        ]
        item = ListedItem(path, entry.size, bytes.fromhex("".join(digests)))
        self._places.update({digest: (file, offset, size) for digest, offset, size in item.chunks()})
        return item


def _bytes_of(package: Package, digest: str) -> bytes:
    blob = package.blobs[digest]
    return blob if isinstance(blob, bytes) else Path(blob).read_bytes()
