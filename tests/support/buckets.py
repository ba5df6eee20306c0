"""Blobs to store, and a proxy in front of the test bucket."""

import os
import re
from urllib.parse import urlsplit

import pytest

from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.storage.blobs import BlobStore, digest_of, pull, push
from aiokt.wire.storage.manifest import Entry, pack_manifest
from support.faults.proxy import Proxy


def by_digest(*contents):
    return {digest_of(data): data for data in contents}


def project(*contents):
    """A spec, and all the blobs that it needs."""
    manifest = pack_manifest(Entry(f"{n}.py", digest_of(data), len(data)) for n, data in enumerate(contents))
    return ServiceSpec(Code(Target("fn", "f", "m"), manifest=digest_of(manifest))), by_digest(
        manifest, *contents
    )


def operations_of(holder):
    """A gateway's `Blobs` or a pod's `BlobStore`, as a peer."""

    async def operate(name, arguments):
        answer = getattr(holder, name.removeprefix("blobs."))(**arguments)
        return answer if isinstance(holder, BlobStore) else await answer

    return operate


async def upload(blobs, contents):
    await push(operations_of(blobs), contents)


async def upload_unasked(blobs, contents):
    """So that nothing but their age keeps them."""
    await blobs.write("upload", [[digest, 0, data, True] for digest, data in contents.items()])


async def download(holder, digests):
    found = {}
    async for batch in pull(operations_of(holder), dict.fromkeys(digests, 2**40)):
        for digest, _, data, _ in batch:
            found[digest] = found.get(digest, b"") + data
    return found


def using(*digests):
    async def in_use():
        return set(digests)

    return in_use


class BucketProxy(Proxy):
    def __init__(self, port, address):
        super().__init__(port)
        self.host = address
        self.requests = []
        self._losses["up"] = self

    def filter(self, writer, data):
        self.requests += [line.decode() for line in re.findall(rb"([A-Z]{3,6} /\S*) HTTP/1.1\r\n", data)]
        return data


@pytest.fixture
async def bucket_proxy(shared_state, monkeypatch):
    """Stores that are opened from now on go through it."""
    server = urlsplit(os.environ["AWS_ENDPOINT_URL"])
    async with BucketProxy(server.port, server.hostname) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
