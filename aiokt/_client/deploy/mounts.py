"""A deploy's mounts. The gateway pins keys. Buckets are read here, with the deployer's own credentials."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from aiokt._client.client import AsyncClient
from aiokt._client.connection.features import require_feature
from aiokt._client.console.output import notice
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.spec import Mount

if TYPE_CHECKING:
    from aiokt._client.data.buckets import BucketFiles

_WORTH_A_NOTICE = 64 << 20


async def foreseen_mounts(
    client: AsyncClient, namespace: str, service: str, mounts: Sequence[Mount]
) -> tuple[Mount, ...]:
    """With the versions that a deploy would take. It changes nothing, and raises if one is missing."""
    return tuple([(await _find(client, namespace, service, mount))[0] for mount in mounts])


async def provide_mounts(
    client: AsyncClient, namespace: str, service: str, mounts: Sequence[Mount]
) -> tuple[Mount, ...]:
    """Copies into the data store those versions of buckets that the service has not had."""
    provided = []
    for mount, (found, bucket) in [(each, await _find(client, namespace, service, each)) for each in mounts]:
        if bucket is not None and not found.id:
            if bucket.size >= _WORTH_A_NOTICE:
                notice(f"{service}: copying {bucket.size / 2**20:,.0f} MiB from {mount.source}")
            found = replace(found, id=await bucket.store(client, namespace), is_file=bucket.is_file)
        provided.append(mount if bucket is None else found)
    return tuple(provided)


async def _find(
    client: AsyncClient, namespace: str, service: str, mount: Mount
) -> tuple[Mount, "BucketFiles | None"]:
    require_feature((await client._session(namespace)).welcome, "mounts", "mounts")
    bucket = None
    if mount.is_bucket:
        bucket = await asyncio.to_thread(_bucket_files, mount.source)
        mount = replace(mount, version=await bucket.look())
    arguments = {"name": service, "mount": dataclass_codec.dump(mount)}
    found = await client._operate("mounts.find", arguments, namespace)
    return dataclass_codec.load(Mount, found, strict=False), bucket


def _bucket_files(url: str) -> "BucketFiles":
    from aiokt._client.data.buckets import BucketFiles

    return BucketFiles(url)
