"""Gateways watch each other, and trust an address only once the right one has proved itself there."""

import asyncio
import contextlib
import re

import pytest

from aiokt_gateway.ownership.peers import PeerGroup
from aiokt_gateway.routes.api_keys.ledger import RateLedger
from aiokt_gateway.store.leases import Member
from support.gateway_tasks import owned_tasks
from support.kube import until

pytestmark = pytest.mark.anyio


class Answering(asyncio.Protocol):
    def __init__(self, group, transports):
        self._group, self._transports = group, transports

    def connection_made(self, transport):
        self._transport = transport
        self._transports.append(transport)

    def data_received(self, head):
        handshake = self._group.answer(re.search(rb"x-aiokt-peer: (.*)\r", head)[1].decode())
        handshake.connection_made(self._transport)
        self._transport.set_protocol(handshake)
        handshake.data_received(head)


@contextlib.asynccontextmanager
async def watching(*, name="b", secret="secret"):
    """Gives what one gateway knows of "b", once it knows anything, and a way to end what answers for it."""
    changed, transports = asyncio.Event(), []
    async with owned_tasks() as tasks:
        there = PeerGroup(Member(name, name, "", ""), secret, None, tasks, lambda: None, RateLedger())
        there.follow([], [7, 8])
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Answering(there, transports), "127.0.0.1", 0)

        async def end():
            server.close()
            for transport in transports:
                transport.abort()
            await until(lambda: here.by_id["b"].has_ended)

        here = PeerGroup(Member("a", "a", "", ""), "secret", None, tasks, changed.set, RateLedger())
        here.follow([Member("b", "b", f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "")], [])
        await changed.wait()
        with contextlib.closing(server):
            yield here.by_id["b"], end


async def test_the_end_of_a_gateway_is_noticed_with_no_lease():
    async with watching() as (peer, end):
        assert (peer.is_reachable, peer.has_ended) == (True, False)
        await until(lambda: peer.epochs == [7, 8])
        await end()
        assert (peer.is_reachable, peer.has_ended) == (False, True)


@pytest.mark.parametrize("other", [{"name": "its successor"}, {"secret": "of another installation"}])
async def test_whatever_else_has_its_address_is_not_taken_for_it(other):
    async with watching(**other) as (peer, _):
        assert (peer.is_reachable, peer.has_ended) == (False, True)
