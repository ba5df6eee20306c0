"""Storing an encoded value, and getting it back: mapped if its chunks are on this machine."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aiokt._client.data.access import DataAccess, open_object
from aiokt.wire.codecs import Payload
from aiokt.wire.data.values import map_payload, read_payload, upload_value
from aiokt.wire.errors import DataStoreError, Error
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.schema.data import new_object_id
from aiokt.wire.storage.blobs import BlobStore, digest_of
from aiokt.wire.storage.listing import Listing

_TRUSTED_FOR = 1.0  # so that the items of a map do not each ask their pod
_CLEAN_UP_TIMEOUT = 3.0


class StoredValue(NamedTuple):
    id: str
    size: int
    is_in_pod: bool
    hash: str  # by which a batch knows the same value when its driver runs again


class _Mappable(NamedTuple):
    listing: Listing
    directory: BlobStore
    until: float


_in_own_pod: dict[str, _Mappable] = {}  # by id


async def store_value(
    access: DataAccess, payload: Payload, codec: str, terms: Mapping[str, Any], *, may_stay_in_pod: bool
) -> StoredValue:
    id, is_in_pod = new_object_id(), may_stay_in_pod and access.own_pod is not None
    try:
        async with access.nearest() if is_in_pod else contextlib.nullcontext(access.gateway) as operate:
            listing = await upload_value(operate, id, payload, codec, terms)
    except (asyncio.CancelledError, OSError):
        if not is_in_pod:  # or its part of the quota would be taken for as long as it was to live
            with contextlib.suppress(Error, OSError):
                async with asyncio.timeout(_CLEAN_UP_TIMEOUT):
                    await access.gateway("data.delete", {"id": id})
        raise
    return StoredValue(id, listing.size, is_in_pod, digest_of(listing.pack())[:16])


async def load_value(
    access: DataAccess, id: str, on_progress: Callable[[int], None] = ignore
) -> tuple[Payload, str]:
    """With its codec."""
    is_from_pod, now = access.own_pod is not None, time.monotonic()
    if is_from_pod and (known := _in_own_pod.get(id)) and now < known.until:
        with contextlib.suppress(FileNotFoundError):
            return await asyncio.to_thread(map_payload, known.listing, known.directory), _codec(known.listing)
    async with access.nearest() as operate:
        opened, listing, reader = await open_object(operate, id, **({"whole": True} if is_from_pod else {}))
        codec = _codec(listing)
        if opened.directory is not None:
            directory = BlobStore(opened.directory)
            if is_from_pod:
                _remember(id, _Mappable(listing, directory, now + min(_TRUSTED_FOR, opened.lasts or 1e9)))
            if is_from_pod or await asyncio.to_thread(directory.are_intact, listing.sizes, opened.checked):
                with contextlib.suppress(FileNotFoundError):
                    return await asyncio.to_thread(map_payload, listing, directory), codec
        return await read_payload(listing, reader, on_progress), codec


def forget_value(id: str) -> None:
    _in_own_pod.pop(id, None)


def _remember(id: str, mappable: _Mappable) -> None:
    for other, known in list(_in_own_pod.items()):
        if known.until < time.monotonic():
            forget_value(other)
    _in_own_pod[id] = mappable


def _codec(listing: Listing) -> str:
    if listing.codec is None or not listing.items:
        raise DataStoreError("this holds files, not a value")
    return listing.codec
