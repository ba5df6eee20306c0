"""The shortcut's connections beside ASGI's, on a server whose calls the test answers itself."""

import asyncio
from types import SimpleNamespace

import pytest

from aiokt.wire.calls.response import Response
from aiokt.wire.protocol.endpoints import Callee, Caller, join
from aiokt.wire.protocol.frames import RESULT
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.control.route_table import RouteTable
from aiokt_gateway.http.shortcut import ShortcutProtocol
from aiokt_gateway.routes.arrivals import Arrivals
from aiokt_gateway.routes.services import ServiceRoutes
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from support.http_server import TIMEOUT, connection_to

pytestmark = pytest.mark.anyio

SHORTCUT = b"POST /team/sums/add HTTP/1.1\r\nHost: here\r\nContent-Length: 2\r\n\r\n{}"
ASGI = SHORTCUT.replace(b"/add", b"/add?not-the-shortcut")
either_way = pytest.mark.parametrize("sent", [SHORTCUT, ASGI], ids=["shortcut", "asgi"])


class Routes(ServiceRoutes):
    def __init__(self):
        self.asgi_requests, self.calls = 0, asyncio.Queue()
        self.callee = Callee(lambda callee, frame: self.calls.put_nowait(Response(callee, frame)))
        join(caller := Caller(), self.callee)
        code = SimpleNamespace(target=SimpleNamespace(kind="fn"))
        spec = SimpleNamespace(code=code, distribution=None, serving=Serving(auth=False))
        service = SimpleNamespace(spec=spec, key=ServiceKey("team", "sums"))
        controller = SimpleNamespace(
            running=lambda key: service, shard_number=lambda key: 0, routes=RouteTable(dict)
        )
        shard = SimpleNamespace(requests=set(), http_callers={"team": caller})
        ownership = SimpleNamespace(held=lambda number: shard, peers=None)
        gateway = SimpleNamespace(controller=controller, ownership=ownership, auth=None, on_tokens_changed=[])
        gateway.settings = GatewaySettings(None)
        gateway.arrivals = Arrivals(gateway.settings, controller, ownership)
        super().__init__(gateway, None)

    async def __call__(self, scope, receive, send):
        self.asgi_requests += 1
        await super().__call__(scope, receive, send)


@pytest.fixture
async def routes():
    return Routes()


@pytest.fixture
async def link(routes):
    async with connection_to(routes, ShortcutProtocol) as link:
        yield link


async def exchange(link, routes, sent):
    await link.send(sent)
    (await routes.calls.get()).finish(b"<3>")
    assert (await link.reader.readuntil(b"<3>")).startswith(b"HTTP/1.1 200")


async def test_a_small_call_takes_the_shortcut_also_after_one_that_did_not(link, routes):
    for sent, asgi_requests in (SHORTCUT, 0), (SHORTCUT, 0), (ASGI, 1), (SHORTCUT, 1):
        await exchange(link, routes, sent)
        assert routes.asgi_requests == asgi_requests


@pytest.mark.parametrize(
    "before",
    [[SHORTCUT], [ASGI], [ASGI, SHORTCUT], [SHORTCUT, ASGI]],
    ids=["shortcut", "asgi", "asgi then shortcut", "shortcut then asgi"],
)
@pytest.mark.parametrize("unfinished", [b"", SHORTCUT[:-1], SHORTCUT[:40]], ids=["idle", "body", "head"])
async def test_a_silent_connection_is_closed(link, routes, before, unfinished):
    for sent in before:
        link.let_pass(1)
        await exchange(link, routes, sent)
    await link.send(unfinished)
    assert await link.is_closed_when_patience_ends()


@either_way
async def test_a_call_may_take_longer_than_a_connection_may_idle(link, routes, sent):
    await exchange(link, routes, sent)
    await link.send(sent)
    call = await routes.calls.get()
    link.let_pass(2 * TIMEOUT)
    call.finish(b"<4>")
    assert (await link.reader.readuntil(b"<4>")).startswith(b"HTTP/1.1 200")


@either_way
async def test_a_call_that_is_open_at_shutdown_is_answered(link, routes, sent):
    await link.send(sent)
    call = await routes.calls.get()
    link.protocol.shutdown()
    call.finish(b"<3>")
    reply = await link.reader.read()
    assert b"connection: close" in reply and reply.endswith(b"<3>")


@either_way
async def test_a_result_that_cannot_be_taken_in_is_explained(link, routes, sent):
    await link.send(sent)
    routes.callee.finish([RESULT, (await routes.calls.get()).call, None])
    assert b"x-aiokt-version" in await link.reader.readuntil(b"\r\n\r\n")
    await link.reader.readuntil(b"neither a body nor chunks")
