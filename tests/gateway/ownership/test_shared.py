"""One gateway follows the table of shards, on PostgreSQL."""

import contextlib

import pytest

from aiokt.wire.schema.shards import SHARDS
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.ownership.shared import SharedOwnership
from aiokt_gateway.store import postgres
from aiokt_gateway.store.leases import Member
from support.gateway_tasks import owned_tasks
from support.kube import until

pytestmark = [pytest.mark.anyio, pytest.mark.shared]


class HostWithNoService:
    def take(self, epochs):
        return [Shard(number, SHARDS, epoch) for number, epoch in epochs.items()]

    async def catch_up(self):
        pass

    def give_up(self, shard):
        shard.given_up.set()
        return self.catch_up


async def test_a_database_that_is_put_back_gives_no_shard_an_earlier_epoch(shared_state):
    """Its pods and records would refuse that one for good."""
    url = shared_state.database_url
    async with owned_tasks() as tasks:
        ownership = SharedOwnership(url, Member("a", "a", "", ""), None, HostWithNoService(), tasks)
        async with contextlib.aclosing(ownership), contextlib.AsyncExitStack() as stack:
            await ownership.start()
            before = await until(lambda: ownership.held(3))
            stack.push_async_callback((db := await postgres.connect(url)).close)
            await db.execute("UPDATE shards SET epoch = epoch - 1000 WHERE number = 3; NOTIFY aiokt_shards")
            await before.given_up.wait()
            assert (await until(lambda: ownership.held(3))).epoch > before.epoch
