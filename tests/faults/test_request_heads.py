"""HTTP requests whose head never ends."""

import pytest
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from aiokt_gateway.http.protocol import BoundedProtocol
from support.http_server import connection_to

pytestmark = pytest.mark.anyio

WHOLE = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"
UNFINISHED = b"GET / HTTP/1.1\r\nLong: "


async def measure(scope, receive, send):
    await PlainTextResponse(f"<{len(await Request(scope, receive).body())}>")(scope, receive, send)


async def test_a_body_may_be_long_and_the_next_head_may_not():
    async with connection_to(measure, BoundedProtocol) as link:
        await link.send(b"POST / HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n" + bytes(1_000_000))
        await link.reader.readuntil(b"<1000000>")
        await link.send(UNFINISHED.ljust(64 * 1024 + 1, b"x"))
        refusal = await link.reader.read()
    assert refusal.startswith(b"HTTP/1.1 431") and b"64 KiB" in refusal


@pytest.mark.parametrize("sent", [b"", UNFINISHED], ids=["nothing", "half of a second head"])
async def test_a_connection_that_sends_no_whole_head_is_closed(sent):
    async with connection_to(measure, BoundedProtocol) as link:
        if sent:
            await link.send(WHOLE)
            await link.reader.readuntil(b"<0>")
            link.let_pass(1)
            await link.send(sent)
        assert await link.is_closed_when_patience_ends()
