"""Calls that hold the slots which their own nested work needs. Most of the time here is waiting."""

import asyncio

import pytest

import aiokt as kt
from support.callers import small
from support.circles import Link, Unseen
from support.kube import until

pytestmark = pytest.mark.anyio


async def deploy(name, compute=None, **serving):
    return await kt.cls(Link, name=name).to_async((compute or small()).serving(**serving))


@pytest.fixture(scope="module")
async def links(backend):
    """One with the default settings, and two with one slot each."""
    return await asyncio.gather(deploy("wide"), deploy("left", concurrency=1), deploy("right", concurrency=1))


def split(outcomes):
    errors = [each for each in outcomes if isinstance(each, Exception)]
    assert all(isinstance(error, kt.Overloaded) for error in errors), errors
    return [str(error) for error in errors], [each for each in outcomes if each not in errors]


async def test_one_call_gives_way_when_every_thread_waits_for_a_thread(links):
    wide, *_ = links
    [error], results = split(await wide.sync_self.map([32] * 32 + [1] * 10, return_exceptions=True))
    assert "wide.sync_self -> wide.sync_self" in error
    assert results == ["leaf"] * 41 and await wide.times("sync") == 41


async def test_output_does_not_go_round_a_circle_for_ever(links, capsys):
    wide, *_ = links
    await wide.say.options(stream_logs=True)(True)
    assert capsys.readouterr().out.count("of no call") == 2  # from the worker, and by way of the nested call


@pytest.mark.parametrize(("between", "how"), [([], "map"), (["wide"], "affinity")])
async def test_one_call_gives_way_in_a_circle_of_services(links, between, how):
    _, left, right = links
    meet = "wide", how, 2
    calls = left.follow([*between, "right"], how, meet), right.follow(["left"], how, meet)
    [error], results = split(await asyncio.gather(*calls, return_exceptions=True))
    assert all(f"{name}.follow -> " in error for name in ["left", "right", *between])
    assert results == ["leaf"]


async def test_streams_broadcasts_and_jobs_are_routes_too(links):
    _, left, right = links
    calls = left.follow(["left"], "stream"), right.sync_broadcast()
    (stream, broadcast), _ = split(await asyncio.gather(*calls, return_exceptions=True))
    assert "left.follow -> left.follow" in stream and "right.sync_broadcast -> right.sync" in broadcast
    assert await right.times("broadcast") == 0
    with pytest.raises(kt.Overloaded, match=r"left\.follow -> left\.follow.*stays queued"):
        await left.follow(["left"], "job")


async def test_nothing_is_refused_while_a_slot_will_come_free(links):
    wide, left, right = links
    behind = asyncio.ensure_future(right.follow(["wide"], "gate"))
    nested = asyncio.ensure_future(wide.follow(["right"]))
    await left.follow(["left"], "background")  # which outlasts the search for a deadlock
    await wide.open("gate")
    assert await asyncio.gather(behind, nested, left.background_result()) == [None, "leaf", "leaf"]


async def test_a_service_that_may_grow_does_so_before_anything_is_refused(backend):
    grows = await deploy("grows", small().autoscale(min_scale=1, max_scale=2, target=50), concurrency=1)
    assert await grows.follow(["grows"]) == "leaf"
    with pytest.raises(kt.Overloaded, match=r"grows\.follow -> grows\.follow"):
        await grows.follow(["grows", "grows"])
    await grows.teardown()


async def test_a_wait_that_cannot_be_proved_is_warned_of_and_not_refused(backend, capsys):
    printed = []

    def has_printed(text):
        printed.append("".join(capsys.readouterr()))
        return text in "".join(printed)

    async def hang(client, route, **serving):
        service = await kt.cls(Unseen, name=route).to_async(small().serving(**serving))
        call = asyncio.ensure_future(getattr(service, route).options(stream_logs=True)())
        warning = f"possible deadlock in {route}.{route} -> {route}.{route}"

        async def is_told():
            events = [line.text async for line in client.logs(route, events=True, follow=False)]
            return any(text.startswith(warning) for text in events) and (await client.status(route)).cause

        await until(lambda: has_printed(f"aiokt: {warning}"))
        cause = await until(is_told)
        assert not call.done()
        call.cancel()
        await service.teardown()
        return cause

    async with kt.AsyncClient() as client:
        thread, *_ = await asyncio.gather(
            hang(client, "thread", concurrency=1),
            hang(client, "poll", concurrency=1),
            hang(client, "blocking"),
        )
    assert thread.startswith("possible deadlock")
