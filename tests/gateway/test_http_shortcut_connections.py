"""The shortcut's connections beside ASGI's, on a server whose calls the test answers itself."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest
import uvicorn

from aiokt.wire.frames import RESULT
from aiokt.wire.response import Response
from aiokt.wire.sides import Callee, Caller, join
from aiokt.wire.spec import Serving
from aiokt_gateway.http_shortcut import ShortcutProtocol
from aiokt_gateway.routes.services import ServiceRoutes

pytestmark = pytest.mark.anyio

SHORTCUT = b"POST /team/sums/add HTTP/1.1\r\nHost: here\r\nContent-Length: 2\r\n\r\n{}"
ASGI = SHORTCUT.replace(b"/add", b"/add?not-the-shortcut")
either_way = pytest.mark.parametrize("sent", [SHORTCUT, ASGI], ids=["shortcut", "asgi"])


class Routes(ServiceRoutes):
    def __init__(self):
        self.asgi_requests, self.calls = 0, asyncio.Queue()
        self.callee = Callee(lambda callee, frame: self.calls.put_nowait(Response(callee, frame)))
        join(caller := Caller(), self.callee)
        spec = SimpleNamespace(distribution=None, serving=Serving(auth=False))
        controller = SimpleNamespace(running=lambda key: SimpleNamespace(key=key, spec=spec))
        super().__init__(
            SimpleNamespace(controller=controller, auth=None, http_caller=lambda _: caller), None
        )

    async def __call__(self, scope, receive, send):
        self.asgi_requests += 1
        await super().__call__(scope, receive, send)


@contextlib.asynccontextmanager
async def connection(patience=600):
    routes = Routes()
    options = {"timeout_keep_alive": patience, "lifespan": "off", "ws": "none", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(routes, interface="asgi3", http=ShortcutProtocol, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        try:
            yield SimpleNamespace(routes=routes, server=server, reader=reader, write=writer.write)
        finally:
            writer.close()
            server.should_exit = True
            await serving


async def exchange(link, sent):
    link.write(sent)
    (await link.routes.calls.get()).finish(b"<3>")
    assert (await link.reader.readuntil(b"<3>")).startswith(b"HTTP/1.1 200")


async def test_a_small_call_takes_the_shortcut_also_after_one_that_did_not():
    async with connection() as link:
        for sent, asgi_requests in (SHORTCUT, 0), (SHORTCUT, 0), (ASGI, 1), (SHORTCUT, 1):
            await exchange(link, sent)
            assert link.routes.asgi_requests == asgi_requests


@pytest.mark.parametrize("before", [[SHORTCUT], [ASGI], [ASGI, SHORTCUT], [SHORTCUT, ASGI]], ids=len)
@pytest.mark.parametrize("unfinished", [b"", SHORTCUT[:-1], SHORTCUT[:40]], ids=["idle", "body", "head"])
async def test_a_silent_connection_is_closed(before, unfinished):
    async with connection(patience=0.5) as link:
        for sent in before:
            await exchange(link, sent)
        link.write(unfinished)
        assert await link.reader.read() == b""


@either_way
async def test_a_call_may_take_longer_than_a_connection_may_idle(sent):
    async with connection(patience=0.5) as link:
        await exchange(link, sent)
        link.write(sent)
        call = await link.routes.calls.get()
        idle, writer = await asyncio.open_connection(*link.server.servers[0].sockets[0].getsockname())
        with contextlib.closing(writer):
            await idle.read()
        call.finish(b"<4>")
        await link.reader.readuntil(b"<4>")


@either_way
async def test_a_call_that_is_open_at_shutdown_is_answered(sent):
    async with connection() as link:
        link.write(sent)
        call = await link.routes.calls.get()
        [protocol] = link.server.server_state.connections
        protocol.shutdown()
        call.finish(b"<3>")
        reply = await link.reader.read()
    assert b"connection: close" in reply and reply.endswith(b"<3>")


@either_way
async def test_a_result_that_cannot_be_taken_in_is_explained(sent):
    async with connection() as link:
        link.write(sent)
        link.routes.callee.finish([RESULT, (await link.routes.calls.get()).call, None])
        assert b"x-aiokt-version" in await link.reader.readuntil(b"\r\n\r\n")
        await link.reader.readuntil(b"neither a body nor chunks")
