"""A job's attempt, in a gateway that runs in this process."""

import asyncio
import math
from dataclasses import replace

import pytest

from aiokt.wire.codecs import encode
from aiokt.wire.host.home import LocalHome
from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt_gateway.jobs.attempt import JobAttempt
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobSettings, JobStore
from support.gateway_here import gateway_here

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "counter")
SPEC = ServiceSpec(Code(Target("cls", "Counter", module="collections", qualname="Counter")))


@pytest.fixture
async def gateway(tmp_path):
    home = LocalHome(tmp_path)
    async with gateway_here(home) as gateway:
        yield gateway


async def test_a_job_whose_attempt_crashes_fails_and_frees_its_place(gateway, monkeypatch):
    async def crash(_):
        raise RuntimeError("a fault of the gateway")

    monkeypatch.setattr(JobAttempt, "_watch", crash)
    service, pending, _ = await gateway.controller.deploy(KEY, SPEC, None)
    await pending.done.wait()
    await gateway.jobs.spawn(
        KEY, "total", JobSettings(), [("job", encode([[], {}], "msgpack", inline=True), None)]
    )
    while (job := await gateway.jobs.store.get(KEY.namespace, "job")).state in ("queued", "running"):
        await service.changed.wait()
    assert job.state == "failed"
    (replica,) = service.replicas.values()
    await service.until(lambda: not (replica.destination.jobs or replica.destination.in_flight))


async def test_a_job_that_asks_for_a_place_during_a_teardown_is_cancelled(gateway, monkeypatch):
    run, has_run = JobAttempt.run, asyncio.Event()

    async def run_and_tell(attempt):
        await run(attempt)
        has_run.set()

    monkeypatch.setattr(JobAttempt, "run", run_and_tell)
    gateway.controller.on_teardown.insert(0, lambda _: has_run.wait())
    _, pending, _ = await gateway.controller.deploy(KEY, SPEC, None)
    await pending.done.wait()
    await gateway.jobs.spawn(KEY, "total", JobSettings(), [("job", b"", None)])
    await gateway.controller.teardown(KEY)
    assert (await gateway.jobs.store.get(KEY.namespace, "job")).state == "cancelled"


async def test_jobs_that_a_teardown_could_not_cancel_never_run_on_its_successor(gateway, monkeypatch):
    async def away(*_):
        raise StoreError("it is away")

    store, arguments = gateway.jobs.store, encode([[], {}], "msgpack", inline=True)
    await gateway.controller.deploy(KEY, SPEC, None)
    job = await store.add(KEY, "job", "total", JobSettings(), arguments)
    with monkeypatch.context() as patch:
        patch.setattr(JobStore, "cancel_all", away)
        await gateway.controller.teardown(KEY)
        await gateway.controller.deploy(KEY, SPEC, None)
        with pytest.raises(StoreError, match="it is away"):
            await gateway.jobs.spawn(KEY, "total", JobSettings(), [("next", arguments, None)])
    async for ended in store.endings(KEY.namespace, [job.id]):
        assert ended["job"].state == "cancelled"


async def test_a_schedule_and_a_delayed_job_each_keep_a_service_from_expiring(gateway):
    service, pending, _ = await gateway.controller.deploy(KEY, replace(SPEC, inactivity_ttl=3600.0), None)
    await pending.done.wait()
    await gateway.jobs.scheduler.put(KEY, ScheduleSpec("rare", "0 0 29 2 *", ""))
    service.router.stats.last_active = -math.inf
    assert not gateway.controller._has_expired(service)

    (job,) = await gateway.jobs.spawn(KEY, "total", JobSettings(delay=3600.0), [("later", b"", None)])
    await gateway.jobs.scheduler.delete(KEY, "rare")
    await service.until(lambda: not service.has_schedules)
    assert not (gateway.controller._has_expired(service) or service.router.demand)
    await gateway.jobs.cancel(job)
    while not service.stopping:
        await service.changed.wait()
