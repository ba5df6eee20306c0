"""Writes a record, a blob and a job at once and without end, and prints each that was accepted."""

import asyncio
import itertools
import os
import sys
from pathlib import Path

from aiokt.wire.storage.atomic import write_atomically
from aiokt.wire.storage.blobs import BlobStore, digest_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.jobs import JobSettings
from aiokt_gateway.store.stores import open_jobs

KEY = ServiceKey("default", "written")


def content(number):
    return b"%015d\n" % number * 20_000


async def write(root, first):
    blobs, jobs = BlobStore(root / "blobs"), open_jobs(GatewaySettings(root))

    async def record(number):
        await asyncio.to_thread(write_atomically, root / "record", content(number))

    async def blob(number):
        data = content(number)
        for piece in [0, data[:1000], False], [1000, data[1000:], True]:
            await asyncio.to_thread(blobs.write, "upload", [[digest_of(data), *piece]])

    async def job(number):
        await jobs.add(KEY, str(number), "", JobSettings(), content(number))

    async def repeat(kind):
        for number in itertools.count(first):
            await kind(number)
            os.write(1, f"{kind.__name__} {number}\n".encode())

    await asyncio.gather(*map(repeat, [record, blob, job]))


if __name__ == "__main__":
    asyncio.run(write(Path(sys.argv[1]), int(sys.argv[2])))
