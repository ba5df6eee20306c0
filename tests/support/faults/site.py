"""A gateway of the test's own with a Kit on it, and ways in that go round the client."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import pytest

import aiokt as kt
from aiokt.wire.calls.request import Request
from aiokt.wire.errors import CallLost
from aiokt.wire.host.home import LocalHome
from aiokt.wire.transport.dial import dial
from aiokt.wire.transport.sessions import Dialer


class Site:
    def __init__(self, client, address, kit):
        self.client, self.kit = client, kit
        self.url, self.token = address.url, address.token
        self.home = LocalHome(kt.config.home)
        self.gateway = self.home.gateway().pid

    def pod(self, service="kit"):
        """The pod server's process id and address."""
        [record] = [each for each in self.home.pod_records().values() if each["service"] == service]
        return record["pid"], f"http://127.0.0.1:{record['port']}"

    def server(self, which):
        return self.pod() if which == "pod" else (self.gateway, self.url)

    @contextlib.asynccontextmanager
    async def session(self):
        link, _ = await dial(self.url)
        dialer = Dialer()
        await dialer.greet(link, {"token": self.token})
        carrying = asyncio.create_task(dialer.carry(link))
        try:
            yield dialer.caller, link
        finally:
            for request in list(dialer.caller.calls.values()):
                request.cancel()
            dialer.close(CallLost())
            link.abort()
            await asyncio.gather(carrying, return_exceptions=True)

    def head(self, path, *fields):
        lines = [f"POST {path} HTTP/1.1", "Host: here", f"X-Aiokt-Token: {self.token}", *fields, "", ""]
        return "\r\n".join(lines).encode()


def start(caller, service, method, body, **options):
    request = Request(caller, asyncio.get_running_loop().create_future())
    request.start(service, method, "", options, body)
    return request


@contextlib.asynccontextmanager
async def connected(url):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


@pytest.fixture(scope="module")
async def site(callees):
    async with kt.testing.gateway() as client:
        kit = await kt.cls(callees.Kit).to_async(kt.Compute())
        yield Site(client, (await client._session()).address, kit)
