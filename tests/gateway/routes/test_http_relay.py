"""The relay between a real server and an owner whose bytes the test reads and writes itself."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from aiokt.wire.errors import CallLost
from aiokt_gateway.control.route_table import RouteMatch
from aiokt_gateway.http.protocol import BoundedProtocol
from aiokt_gateway.ownership.base import Owner
from aiokt_gateway.ownership.peers import Peer, PeerGroup
from aiokt_gateway.routes.forwarding import Forwarding
from aiokt_gateway.routes.http_relay import HttpRelay
from aiokt_gateway.routes.relayed import RequestSource, relayed_source
from aiokt_gateway.routes.replies import reply
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.leases import Member
from support.http_server import connection_to

pytestmark = pytest.mark.anyio

GET = b"GET /team/app/http/a%2Fb?c=%20 HTTP/1.1\r\nHost: here\r\n\r\n"
ANSWER = b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\nx-odd: \xe9\r\n\r\n<1>"
BEGUN = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n3\r\n<1>\r\n"


@pytest.fixture
async def site():
    accepted, relay = asyncio.Queue(), HttpRelay()
    async with await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0) as server:
        member = Member("b", "b", f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "")
        peer = Peer(member, PeerGroup(member, "secret", None, None, None, None))
        peer.is_reachable = True

        async def app(scope, receive, send):
            try:
                await relay.relay(
                    await relay.connect(Owner(peer, 7)), RequestSource(("::1", 5)), scope, receive, send
                )
            except CallLost:
                await reply(send, 502, b"<lost>")

        async with connection_to(app, BoundedProtocol) as client:

            async def request(sent):
                await client.send(sent)
                reader, writer = await accepted.get()
                stack.callback(writer.close)
                return reader, writer, await reader.readuntil(b"\r\n\r\n")

            with contextlib.ExitStack() as stack:
                yield SimpleNamespace(client=client, request=request, peer=peer)
                peer.cut()


async def test_a_request_and_its_answer_pass_as_they_are_and_the_connection_is_used_again(site):
    reader, writer, head = await site.request(GET)
    assert head.startswith(GET[:-2].replace(b"Host", b"host"))
    headers = [tuple(line.split(b": ")) for line in head.split(b"\r\n")[1:-2]]
    assert relayed_source(headers, site.peer.group) == RequestSource(("::1", 5), 7)
    for _ in range(2):
        writer.write(ANSWER)
        assert b"x-odd: \xe9\r\n" in await site.client.reader.readuntil(b"<1>")
        await site.client.send(GET)
        assert await reader.readuntil(b"\r\n\r\n") == head


async def test_a_client_cannot_speak_for_a_gateway_or_hide_a_body(site):
    forged = b"X-Aiokt-Relayed: guess 9 9 host\r\nConnection: content-length\r\nContent-Length: 2\r\n\r\nhi"
    reader, _, head = await site.request(GET[:-2] + forged)
    assert b"guess" not in head and head.count(b"content-length: 2\r\n") == 1
    assert await reader.readexactly(2) == b"hi"
    assert relayed_source([(b"x-aiokt-relayed", b"guess 9 9 host")], site.peer.group) is None


async def test_the_owner_is_told_the_route_and_what_a_proxy_said(site):
    route = RouteMatch(ServiceKey("ml", "shop"), "/v1")
    source = RequestSource(("::1", 5), 7, Forwarding("https", earlier="192.0.2.1, 192.0.2.2"), route)
    field = source.header_for(Owner(site.peer, 7)).removesuffix(b"\r\n").split(b": ", 1)
    assert relayed_source([field], site.peer.group) == source


async def test_both_bodies_pass_while_they_are_being_sent(site):
    reader, writer, _ = await site.request(GET[:-2] + b"Transfer-Encoding: chunked\r\n\r\n2\r\nup\r\n")
    assert await reader.readuntil(b"up\r\n") == b"2\r\nup\r\n"
    writer.write(BEGUN)
    await site.client.reader.readuntil(b"<1>")
    await site.client.send(b"0\r\n\r\n")
    assert await reader.readuntil(b"\r\n\r\n") == b"0\r\n\r\n"


async def test_the_answer_to_head_has_no_body_to_wait_for(site):
    _, writer, _ = await site.request(GET.replace(b"GET", b"HEAD"))
    writer.write(ANSWER[:-3])
    assert b"content-length: 3" in await site.client.reader.readuntil(b"\r\n\r\n")
    _, writer, _ = await site.request(GET)
    writer.write(ANSWER)
    assert (await site.client.reader.readuntil(b"<1>")).startswith(b"HTTP/1.1 200")


async def test_the_owner_learns_that_the_client_has_left(site):
    reader, _, _ = await site.request(GET)
    site.client.writer.close()
    with contextlib.suppress(ConnectionResetError):
        assert await reader.read() == b""


async def test_an_owner_that_is_lost_gives_an_error_and_never_a_part_for_the_whole(site):
    await site.request(GET)
    site.peer.cut()
    assert (await site.client.reader.readuntil(b"<lost>")).startswith(b"HTTP/1.1 502")
    _, writer, _ = await site.request(GET)
    writer.write(BEGUN)
    await site.client.reader.readuntil(b"<1>\r\n")
    writer.close()
    assert await site.client.reader.read() == b""  # with no last chunk
