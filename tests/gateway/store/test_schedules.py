import asyncio
import contextlib
from dataclasses import replace

import pytest

import aiokt as kt
from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import schedules
from aiokt_gateway.store.schedules import Plan, StoredSchedule
from aiokt_gateway.store.stores import open_jobs

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "work")
SPEC = ScheduleSpec("often", "* * * * *", "YXJncw==", settings={"retries": 2})


@pytest.fixture
async def store(settings):
    async with contextlib.aclosing(open_jobs(settings, lambda: 1000.0)) as store:
        yield store


async def test_a_tick_that_is_carried_out_twice_has_one_job_even_if_that_was_deleted(store):
    schedule = await store.schedules.put(StoredSchedule(KEY, replace(SPEC, overlap="allow"), 60.0, 0.0))
    plan = Plan([60.0, 120.0], 180.0, 121.0)
    await asyncio.gather(*(store.schedules.carry_out(schedule, plan) for _ in range(2)))
    second, first = await store.newest("default", None, 10)
    assert (first.id, second.id) == ("work.often.19700101T000100Z", "work.often.19700101T000200Z")
    assert (first.settings.retries, await store.start(first, "x", {})) == (2, b"args")
    await store.end(first, "succeeded", b"")
    await store.delete(first)
    await store.schedules.carry_out(schedule, plan)
    assert await store.newest("default", None, 10) == [second]
    assert await store.schedules.outlook() == {KEY: (180, 121)}


async def test_ticks_are_skipped_while_the_last_job_has_not_ended(store):
    async def tick(moment):
        (schedule,) = await store.schedules.of_service(KEY)
        return await store.schedules.carry_out(schedule, Plan([moment], moment + 60, moment))

    await store.schedules.put(StoredSchedule(KEY, SPEC, 60.0, 0.0))
    assert [await tick(60.0), await tick(120.0)] == [
        [],
        ["its job work.often.19700101T000100Z has not ended"],
    ]
    await store.cancel_all(KEY, b"")
    assert await tick(180.0) == []
    assert (await store.schedules.of_namespace("default"))[0][-2:] == ("work.often.19700101T000300Z", 1)


async def test_putting_one_again_loses_no_tick_and_makes_none_of_a_plan_for_the_old(store, monkeypatch):
    put = store.schedules.put
    old = await put(StoredSchedule(KEY, SPEC, 60.0, 0.0))
    assert (await put(StoredSchedule(KEY, replace(SPEC, method="m"), 120.0, 61.0))).next_tick == 60
    await store.schedules.carry_out(old, Plan([60.0], 120.0, 61.0))
    assert await store.newest("default", None, 10) == []
    hourly = StoredSchedule(KEY, replace(SPEC, cron="@hourly"), 3600.0, 61.0)
    assert (await put(hourly, replace=False)).spec.method == "m"
    monkeypatch.setattr(schedules, "SCHEDULES_LIMIT", 1)
    assert await put(hourly) == hourly
    with pytest.raises(kt.LimitExceeded):
        await put(StoredSchedule(KEY, replace(SPEC, name="another"), 60.0, 0.0))
    await store.schedules.delete_all(KEY)
    assert await store.schedules.outlook() == {}
