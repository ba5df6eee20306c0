"""Pinning a deploy's mounts: each gets an object of its own, which lasts as long as some revision has it.

The gateway never reads a bucket for a deployer, who would gain its credentials and its place in the network.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.data.selection import items_of
from aiokt.wire.errors import DataLost, DataStoreError
from aiokt.wire.schema.data import check_object_id, new_object_id
from aiokt.wire.schema.keys import KeyPart, folders_above, normal_key
from aiokt.wire.schema.spec import Mount, ServiceSpec
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.listing import Listing
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import keep_refs
from aiokt_gateway.routes.operations.registry import operation


class _KeyFiles(NamedTuple):
    parts: Sequence[KeyPart]
    listing: Listing
    version: str
    is_file: bool


@operation("mounts.find", scope="deploy")
async def find(context: OperationContext, name: str, mount: Mount) -> Any:
    """With a key's present version, and with an `id` if the service still has that version."""
    if not mount.is_bucket:
        async with _holding_key(context, mount) as files:
            mount = replace(mount, version=files.version, is_file=files.is_file)
    return dataclass_codec.dump(await _as_before(context, name, mount) or mount)


async def pin_mounts(context: OperationContext, name: str, spec: ServiceSpec) -> ServiceSpec:
    """A mount that has a version, as in a rollback, gets that one or fails."""
    return replace(spec, mounts=tuple([await _pin(context, name, mount) for mount in spec.mounts]))


async def _pin(context: OperationContext, name: str, mount: Mount) -> Mount:
    if mount.id and await _exists(context, mount.id):
        await keep_refs(context, [mount.id], "service", name)
        if mount.is_bucket:  # its deployer's hold has served
            await context.gateway.data.registry.delete(context.namespace, mount.id)
        return mount
    if mount.is_bucket:
        raise DataLost(
            f"the store has no copy of {mount.source} for the mount {mount.path!r}; deploy it again"
        )
    async with _holding_key(context, mount) as files:
        if mount.version not in ("", files.version):
            raise DataLost(
                f"the store no longer has the version of the key {mount.source!r} that was mounted at "
                f"{mount.path!r}. Put that again, or deploy the service to mount the present one"
            )
        mount = replace(mount, version=files.version, is_file=files.is_file)
        mount = await _as_before(context, name, mount) or replace(
            mount, id=await _store(context, name, files)
        )
        await keep_refs(context, [mount.id], "service", name)
    return mount


@contextlib.asynccontextmanager
async def _holding_key(context: OperationContext, mount: Mount) -> AsyncIterator[_KeyFiles]:
    registry, namespace, key = context.gateway.data.registry, context.namespace, normal_key(mount.source)
    hold = registry.lease("client", new_object_id())
    try:
        parts = await context.gateway.keys.resolve(namespace, key, hold)
        listings = [await registry.listing(namespace, part.id) for part in parts]
        yield await asyncio.to_thread(_files_of, key, parts, listings)
    except DataStoreError as error:
        error.args = (f"cannot mount {mount.path!r}: {error}",)
        raise
    finally:
        await registry.release(namespace, hold.kind, hold.name)


def _files_of(key: str, parts: Sequence[KeyPart], listings: Sequence[bytes]) -> _KeyFiles:
    """Times are left out, so that putting the same files again makes no new version."""
    items, is_file = [], False
    for part, packed in zip(parts, listings, strict=True):
        if part.kind == "value":
            raise DataStoreError(f"the key {part.key!r} holds tensors, not files; read those with kt.get")
        listing = Listing.parse(packed)
        items += [item._replace(modified=0) for item in items_of(part, listing, key, contents=True)]
        own = (item for item in listing.items if part.kind == "file" or item.kind != "folder")
        is_file |= key in (part.key if part.kind == "file" else f"{part.key}/{item.path}" for item in own)
    filled = {folder for item in items for folder in folders_above(item.path)}  # one put may have it empty
    listing = Listing(sorted(item for item in items if item.path not in filled))
    return _KeyFiles(parts, listing, digest_of(bytes([is_file]) + listing.pack()), is_file)


async def _store(context: OperationContext, name: str, files: _KeyFiles) -> str:
    """Its chunks are those of the key, so it takes no room until that changes."""
    data, namespace, id = context.gateway.data, context.namespace, new_object_id()
    await keep_refs(context, [part.id for part in files.parts if part.locale == "local"], "service", name)
    packed, hold = await asyncio.to_thread(files.listing.pack), data.registry.lease("service", name)
    await data.add(namespace, id, packed, files.listing, "arriving", [hold], may_share=True)
    if missing := await data.commit(namespace, id, flush=True):
        raise DataLost(f"the store has lost {len(missing)} chunks of its key; put that again")
    return id


async def _as_before(context: OperationContext, name: str, mount: Mount) -> Mount | None:
    service = context.gateway.controller.running(context.key(name))
    for revision in reversed(service.record.revisions) if service else ():
        for earlier in revision.spec.mounts:
            if earlier.version == mount.version and await _exists(context, earlier.id):
                return replace(mount, id=earlier.id, is_file=earlier.is_file)
    return None


async def _exists(context: OperationContext, id: str) -> bool:
    with contextlib.suppress(DataLost):
        await context.gateway.data.registry.find(context.namespace, check_object_id(id))
        return True
    return False
