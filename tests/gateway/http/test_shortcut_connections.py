"""The shortcut's connections beside ASGI's, on a server whose calls the test answers itself."""

import asyncio
import contextlib
from types import SimpleNamespace

import h11
import pytest

from aiokt.wire.calls.response import Response
from aiokt.wire.calls.web import HEAD, WebRequest
from aiokt.wire.codecs import plain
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
NO_SHORTCUT = b"Expect: nothing\r\nHost:"
ASGI = SHORTCUT.replace(b"Host:", NO_SHORTCUT)
either_way = pytest.mark.parametrize("sent", [SHORTCUT, ASGI], ids=["shortcut", "asgi"])


class Routes(ServiceRoutes):
    def __init__(self, kind="fn"):
        self.asgi_requests, self.calls = 0, asyncio.Queue()
        self.callee = Callee(lambda callee, frame: self.calls.put_nowait(Response(callee, frame)))
        join(caller := Caller(), self.callee)
        code = SimpleNamespace(target=SimpleNamespace(kind=kind))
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


SIZED = [(b"Content-Length", b"2"), (b"Set-Cookie", b"a=1"), (b"Set-Cookie", b"b=2"), (b"Keep-Alive", b"5")]


async def web_exchange(request, answer):
    """What the app was asked, what the client read, and whether that took ASGI."""
    async with connection_to(routes := Routes("asgi"), ShortcutProtocol) as link:
        await link.send(request)
        call = await routes.calls.get()
        await answer(call)
        client, events = h11.Connection(h11.CLIENT), []
        client.send(h11.Request(method=request.split()[0], target="/", headers=[("Host", "here")]))
        with contextlib.suppress(h11.RemoteProtocolError):
            while type(event := client.next_event()) is not h11.EndOfMessage:
                if event is h11.NEED_DATA:
                    client.receive_data(await link.reader.read(65536))
                elif type(event) is h11.Response:
                    events += [event.status_code, *(each for each in event.headers if each[0] != b"date")]
                else:
                    events.append(bytes(event.data))
            events.append("end")
        return WebRequest(*plain.unpack(call.body))._replace(client=None), events, bool(routes.asgi_requests)


@pytest.mark.parametrize(
    ("line", "response", "needs_asgi"),
    [
        (b"GET /team/sums/http/a%2Fb/%C3%A9?x=1&y=%20?", (200, SIZED, b"ok"), False),
        (b"DELETE /team/sums/http", (503, SIZED, b"no"), False),
        (b"PUT /team/sums/http/?", (299, SIZED, b"ok"), False),
        (b"GET /team/sums/http/a#b", (200, SIZED, b"ok"), True),
        (b"HEAD /team/sums/http/", (200, SIZED, b"ok"), True),
        (b"GET /team/sums/http/", (200, [], b"ok"), True),
        (b"GET /team/sums/http/", (304, SIZED[1:], b""), True),
        (b"GET /team/sums/http/", (200, SIZED, b"longer than it says"), True),
        (b"GET /team/sums/http/", (200, [*SIZED, (b"a", b"b\r\nc: d")], b"ok"), True),
        (b"GET /team/sums/http/", (200, [*SIZED, (b"a b", b"c")], b"ok"), True),
    ],
)
async def test_a_web_request_and_its_answer_are_the_same_either_way(line, response, needs_asgi):
    request = line + b" HTTP/1.1\r\nHost: here\r\nX-Forwarded-For: far\r\nContent-Length: 2\r\n\r\nhi"

    async def answer(call):
        call.finish(plain.pack(response))

    *quickly, took_asgi = await web_exchange(request, answer)
    *slowly, _ = await web_exchange(request.replace(b"Host:", NO_SHORTCUT), answer)
    assert quickly == slowly and took_asgi == needs_asgi
    assert quickly[0].body == b"hi"


async def test_a_web_request_that_began_on_the_shortcut_may_be_answered_with_a_stream():
    async def answer(call):
        call.note(HEAD, (201, [(b"a", b"b")], b"", None))
        call.open()
        await call.send(b"piece")
        call.finish()

    _, events, _ = await web_exchange(b"GET /team/sums/http/ HTTP/1.1\r\nHost: here\r\n\r\n", answer)
    assert events[0] == 201 and (b"a", b"b") in events and events[-2:] == [b"piece", "end"]


async def test_a_connection_that_turns_into_a_websocket_leaves_no_timer(link):
    link.protocol.ws_protocol_class = lambda **_: asyncio.Protocol()
    await link.send(b"GET /_/channel HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
    assert all(handle.cancelled() for _, handle, _ in link.loop._timers)
    link.protocol.transport.close()
