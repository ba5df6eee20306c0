"""From one gateway's directory of blobs to the bucket of several."""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from aiokt.wire.storage.blobs import digest_of_file
from aiokt_gateway.settings import GatewaySettings, SharedState
from aiokt_gateway.store.objects.bucket import REQUESTS_AT_ONCE
from aiokt_gateway.store.objects.shared import SharedBlobs, SharedObjects
from aiokt_gateway.tasks import for_each

_SAY_EVERY = 2000  # files


async def move_blobs(data: Path, shared: SharedState, say: Callable[[str], object]) -> None:
    """Copy what the bucket lacks. It only reads `data`, and may be interrupted and repeated."""
    source = GatewaySettings(data)
    with tempfile.TemporaryDirectory() as cache:
        objects = SharedObjects(shared.bucket_url, Path(cache))
        for namespace in sorted(await asyncio.to_thread(source.namespaces_with_blobs)):
            directory = source.blob_directory(namespace) / "sha256"
            await _copy(namespace, directory, objects.blobs(namespace), say)


async def _copy(namespace: str, directory: Path, blobs: SharedBlobs, say: Callable[[str], object]) -> None:
    names = await asyncio.to_thread(os.listdir, directory)
    digests = [name for name in names if re.fullmatch("[0-9a-f]{64}", name)]
    missing, copied = await blobs.missing(digests), 0

    async def copy(digest: str) -> None:
        nonlocal copied
        with contextlib.suppress(FileNotFoundError):  # its gateway may still run, and collect
            if await asyncio.to_thread(digest_of_file, directory / digest) != digest:
                say(f"{namespace}: the file {digest} is damaged, and is left out")
                return
            await blobs.catalog.add(digest, directory / digest)
            copied += 1
            if copied % _SAY_EVERY == 0:
                say(f"{namespace}: {copied:,} of {len(missing):,} files so far")

    await for_each(missing, copy, REQUESTS_AT_ONCE)
    say(f"{namespace}: copied {copied:,} files; the bucket had {len(digests) - len(missing):,} already")
