"""HTTP requests whose head never ends."""

import asyncio
import contextlib
import socket

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from aiokt_gateway.http_protocol import BoundedProtocol

pytestmark = pytest.mark.anyio

WHOLE = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"
UNFINISHED = b"GET / HTTP/1.1\r\nLong: "


async def measure(scope, receive, send):
    await PlainTextResponse(f"<{len(await Request(scope, receive).body())}>")(scope, receive, send)


@contextlib.asynccontextmanager
async def connection(patience):
    options = {"timeout_keep_alive": patience, "lifespan": "off", "ws": "none", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(measure, http=BoundedProtocol, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        try:
            yield reader, writer
        finally:
            writer.close()
            server.should_exit = True
            await serving


async def test_a_body_may_be_long_and_the_next_head_may_not():
    async with connection(patience=600) as (reader, writer):
        writer.write(b"POST / HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n" + bytes(1_000_000))
        await reader.readuntil(b"<1000000>")
        writer.write(UNFINISHED.ljust(64 * 1024 + 1, b"x"))
        refusal = await reader.read()
    assert refusal.startswith(b"HTTP/1.1 431") and b"64 KiB" in refusal


@pytest.mark.parametrize("sent", [b"", UNFINISHED])
async def test_a_connection_that_sends_no_whole_head_is_closed(sent):
    async with connection(patience=0.3) as (reader, writer):
        if sent:
            writer.write(WHOLE)
            await reader.readuntil(b"<0>")
            writer.write(sent)
        assert await reader.read() == b""
