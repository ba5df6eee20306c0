"""Copying an object or a folder of a bucket into the data store, with this process's credentials."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from aiokt._client.connection.repeating import SessionSource
from aiokt._client.data.access import DataAccess
from aiokt._client.data.leases import owner_for
from aiokt.wire.data.batches import a_few_at_once
from aiokt.wire.data.hashing import finish_in_thread
from aiokt.wire.data.upload import upload
from aiokt.wire.errors import DataStoreError
from aiokt.wire.schema.data import new_object_id
from aiokt.wire.storage.blobs import BlobStore, digest_of
from aiokt.wire.storage.bucket_errors import cause_of, check_variables
from aiokt.wire.storage.listing import CHUNK_BYTES, ListedItem, Listing, check_size

if TYPE_CHECKING:
    from obstore import ObjectMeta

_RETRIES: Any = {"max_retries": 5, "retry_timeout": timedelta(seconds=60)}


class BucketFiles:
    def __init__(self, url: str) -> None:
        """Blocks."""
        try:
            from obstore.store import from_url
        except ImportError:
            raise DataStoreError(f"reading {url} needs obstore here: pip install obstore") from None
        check_variables(url)
        scheme, _, rest = url.partition("://")
        bucket, _, self._path = rest.partition("/")
        self.is_file = False
        self.size = 0
        self._url = url
        self._files: dict[str, ObjectMeta] = {}  # by listed path
        with self._explained():
            self._store = from_url(f"{scheme}://{bucket}", retry_config=_RETRIES)

    async def look(self) -> str:
        """Gives the version that is there now, without reading any of it."""
        with self._explained():
            await self._list_folder()
            if self._path and not self._files:
                with contextlib.suppress(FileNotFoundError):
                    self._files[self._path.rpartition("/")[2]] = await self._store.head_async(self._path)
                    self.is_file = True
        if not self._files:
            raise DataStoreError(f"cannot mount {self._url}: there is no such object, and none below it")
        return await asyncio.to_thread(self._version)

    async def store(self, client: SessionSource, namespace: str) -> str:
        """That version, as an object that `client` holds. Gives its id."""
        id, spool = new_object_id(), await asyncio.to_thread(tempfile.TemporaryDirectory, prefix="aiokt-")
        try:
            chunks = BlobStore(spool.name)
            listing = await self._download(chunks)
            gateway, terms = DataAccess(namespace, client).gateway, {"owner": owner_for(client, namespace)}
            await upload(gateway, id, listing, lambda digest: chunks.path(digest).read_bytes(), terms)
        finally:
            await finish_in_thread(spool.cleanup)
        return id

    async def _list_folder(self) -> None:
        seen = 0
        async for page in self._store.list(self._path or None, chunk_size=1000):
            check_size(seen := seen + len(page), 0)
            for each in page:
                if each["path"] != self._path:
                    self._files[each["path"].removeprefix(f"{self._path}/")] = each
        await asyncio.to_thread(self._drop_folder_markers)

    def _drop_folder_markers(self) -> None:
        """Consoles make an empty object for each folder, and obstore drops the slash that ends its name."""
        for path in list(self._files):
            while path := path.rpartition("/")[0]:
                if path in self._files and not self._files[path]["size"]:
                    del self._files[path]

    def _version(self) -> str:
        self.size = sum(each["size"] for each in self._files.values())
        facts = [
            (each["path"], each["size"], each["e_tag"] or str(each["last_modified"]))
            for each in self._files.values()
        ]
        return digest_of(json.dumps([self._url, sorted(facts)]).encode())

    async def _download(self, chunks: BlobStore) -> Listing:
        digests: dict[tuple[str, int], str] = {}

        def offsets(path: str) -> range:
            return range(0, self._files[path]["size"], CHUNK_BYTES)

        def keep(place: tuple[str, int], data: bytes) -> None:
            digests[place] = digest_of(data)
            chunks.add({digests[place]: data})

        async def download(place: tuple[str, int]) -> None:
            await finish_in_thread(keep, place, await self._read(self._files[place[0]], place[1]))

        def item(path: str) -> ListedItem:
            joined = bytes.fromhex("".join(digests[path, offset] for offset in offsets(path)))
            return ListedItem(path, self._files[path]["size"], joined)

        await a_few_at_once(((path, offset) for path in self._files for offset in offsets(path)), download)
        return await asyncio.to_thread(lambda: Listing(sorted(map(item, self._files))))

    async def _read(self, file: "ObjectMeta", offset: int) -> bytes:
        span = offset, min(offset + CHUNK_BYTES, file["size"])
        with self._explained():
            answer = await self._store.get_async(file["path"], options={"range": span})
            found, data = answer.meta, bytes(await answer.bytes_async())
        tags = [(each["e_tag"] or "").strip('"') for each in (file, found)]
        if found["size"] != file["size"] or (all(tags) and tags[0] != tags[1]):
            raise DataStoreError(f"{file['path']} changed while {self._url} was being read; deploy again")
        return data

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # obstore raises built-in errors beside its own
            raise DataStoreError(
                f"cannot read {self._url}: {cause_of(error)}. It is read by the process that deploys, "
                "with the provider's own variables there, such as AWS_ACCESS_KEY_ID and AWS_REGION"
            ) from None
