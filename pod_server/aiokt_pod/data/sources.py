"""Where a pod reads chunks: at other pods and the bucket if it can, or else through the gateway."""

import asyncio
from functools import partial

from aiokt.wire.data.batches import a_few_at_once
from aiokt.wire.data.links import linked
from aiokt.wire.data.reading import ChunkSource, through_gateway
from aiokt.wire.schema.data import ChunkHolder, OpenedObject
from aiokt.wire.storage.blobs import Operate
from aiokt.wire.storage.listing import CHUNK_BYTES

_BUCKET_TIMEOUT = 10.0
_RELAYS = 4


def sources_of(opened: OpenedObject, id: str, gateway: Operate) -> list[ChunkSource]:
    sources = []
    for holder in opened.holders:
        if holder.url:
            sources.append(ChunkSource(holder.replica, partial(_from_pod, holder)))
        else:
            if opened.has_links:
                sources.append(ChunkSource("the bucket", partial(_from_bucket, gateway, id)))
            sources.append(through_gateway(gateway, id, holder))
    pods = [holder for holder in opened.holders if holder.url]
    return sources + [through_gateway(gateway, id, holder) for holder in pods[:_RELAYS]]


async def _from_pod(holder: ChunkHolder, digests: list[str]) -> object:
    async with linked(holder.url) as pod:
        return await pod("data.read", {"digests": digests, "may_fetch": holder.may_fetch})


async def _from_bucket(gateway: Operate, id: str, digests: list[str]) -> list[bytes]:
    urls: list[str] = await gateway("data.links", {"id": id, "digests": digests})
    chunks = {}

    async def download(url: str) -> None:
        chunks[url] = await asyncio.to_thread(_download, url)

    await a_few_at_once(urls, download)
    return [chunks[url] for url in urls]


def _download(url: str) -> bytes:
    import http.client
    import urllib.request

    try:
        with urllib.request.urlopen(url, timeout=_BUCKET_TIMEOUT) as response:
            return bytes(response.read(CHUNK_BYTES + 1))
    except http.client.HTTPException as error:
        raise ConnectionError(f"its answer broke off: {error!r}") from None
