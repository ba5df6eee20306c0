import asyncio
import contextlib
import types

import pytest

from aiokt.wire.codecs import plain
from aiokt.wire.schema.batches import BatchSettings
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.batches.manager import BatchManager
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.batches import TORN_DOWN, InputRun
from aiokt_gateway.store.stores import batches_beside, open_jobs
from aiokt_gateway.tasks import Tasks, task_group
from support.items import until

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "work")


def with_no_replica():
    """A controller with one service, and that service's router."""
    shard, router = Shard(0, 1, epoch=1), ServiceRouter(KEY.name)
    shard.routers(KEY.namespace)[KEY.name] = router
    service = types.SimpleNamespace(
        key=KEY,
        router=router,
        origins=shard.origins,
        serving=None,
        spec=types.SimpleNamespace(serving=Serving()),
        record=types.SimpleNamespace(created=1.0),
        wake=lambda: None,
    )
    controller = types.SimpleNamespace(
        shards={0: shard}, shard_number=lambda _: 0, shard_of=lambda _: shard, running=lambda _: service
    )
    return controller, router


async def test_a_teardown_is_stored_before_any_item_is_cancelled(tmp_path):
    """Or a gateway that died between the two would leave the next to start those items again."""
    settings, (controller, router) = GatewaySettings(tmp_path), with_no_replica()
    async with contextlib.aclosing(open_jobs(settings)) as jobs, task_group() as group:
        store = batches_beside(jobs, settings)
        manager = BatchManager(store, controller, Tasks(group))
        batch = await store.open(KEY, 1.0, "batch", "", BatchSettings())
        manager.changed(
            (await store.add_inputs(KEY, batch.id, InputRun(0, plain.pack([b""])), 1, last=True))[0]
        )
        await until(lambda: router.waiting)

        teardown = asyncio.create_task(manager.forget_service(KEY))
        while router.waiting:  # noqa: ASYNC110
            await asyncio.sleep(0)
        assert (await store.get(KEY, batch.id)).stopped == TORN_DOWN
        await teardown
