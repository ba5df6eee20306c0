"""Generators, streamed to their caller."""

import asyncio

import pytest

import aiokt as kt
from support.callers import in_mode, small

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def kit(backend, callees):
    return in_mode(kt.cls(callees.Kit, name="streams").to(small()), awaitable=True)


async def test_generators_stream_in_either_mode(kit):
    for method in (kit.count, kit.sync_count):
        assert [item async for item in method(2000)] == list(range(2000))
        assert list(method(3, async_=False)) == [0, 1, 2]
        assert [item async for item in await method(0)] == []


async def test_an_error_follows_the_items_before_it(kit):
    items = []
    with pytest.raises(ValueError, match="after the last") as caught:
        async for item in kit.count(3, fail=True):
            items.append(item)
    assert items == [0, 1, 2] and "in count" in caught.value.remote_traceback


async def test_a_stream_is_entered_before_its_first_item(kit):
    async with kit.silent("entered") as stream:
        await kit.mark("entered released")
        assert await anext(stream) == "entered"
    with pytest.raises(TypeError, match="required"):
        async with kit.count():
            pytest.fail("a call with wrong arguments was admitted")


async def test_leaving_closes_it_remotely(kit):
    async with kit.endless("left") as stream:
        await anext(stream)
    await kit.until("left closed")
    assert await anext(stream, "ended") == "ended"
    with kit.endless("blocking", async_=False) as blocking:
        next(blocking)
    await kit.until("blocking closed")


async def test_dropping_closes_it_remotely(kit):
    async for _ in kit.endless("dropped"):
        break
    await kit.until("dropped closed")
    next(kit.endless("dropped blocking", async_=False))
    await kit.until("dropped blocking closed")


async def test_another_task_can_close_it(kit):
    stream = kit.silent("closed")
    reader = asyncio.create_task(anext(stream, "ended"))
    await kit.until("closed started")
    await stream.aclose()
    assert await reader == "ended"
    await kit.until("closed cancelled")


async def test_a_timeout_covers_the_whole_stream(kit):
    with pytest.raises(kt.CallTimeout):
        async for _ in kit.endless.options(timeout=0.3)("timed"):
            pass


async def test_an_unread_stream_stops_its_sender_and_no_one_else(kit):
    async with kit.endless("unread", size=100_000):
        await kit.until("unread yielded", 10)
        for i in range(200):
            assert await kit.echo(i) == i
        assert await kit.times("unread yielded") < 50


async def test_a_stream_is_retried_only_before_its_first_item(kit):
    flaky = kit.flaky_stream.options(retries=2)
    assert [item async for item in flaky("early", 2, after=0)] == [3]
    with pytest.raises(kt.Overloaded):
        [item async for item in flaky("late", 1, after=1)]
    assert await kit.times("late") == 1


async def test_a_handle_copes_when_its_target_changes_kind(backend, callees):
    plain = await kt.fn(callees.add, name="changing").to_async(small())
    generator = await kt.fn(callees.count_to, name="changing").to_async(small())
    assert [item async for item in await plain(2)] == list(plain(2, async_=False)) == [0, 1]
    await plain.deploy_async()
    with pytest.raises(TypeError, match="no longer a generator"):
        await anext(generator(2))
