"""Balancing, queueing and autoscaling."""

import asyncio
from collections import Counter

import pytest

import aiokt as kt
from support.callers import small
from support.ledger import Book, Gated, Ledger, Recursive, ready, status_when
from support.mischief import Fragile

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("backend")]


@pytest.fixture(scope="module")
async def book(backend):
    return await kt.cls(Book, name="serving-book").to_async(small())


async def deploy(book, compute, name="served", target=Ledger):
    return await kt.cls(target, name=name).to_async(compute, init_args={"version": 1, "book": book})


async def replicas_answering(method, calls):
    return Counter([(await method())[0] for _ in range(calls)])


async def test_least_load_avoids_a_busy_replica_and_round_robin_does_not(book):
    for balance, expected in ("least_load", [10]), ("round_robin", [5, 5]):
        ledger = await deploy(book, small(replicas=2).serving(balance=balance))
        held = asyncio.create_task(ledger.hold(balance))
        await book.until_waiting(balance)
        assert list((await replicas_answering(ledger.who, 10)).values()) == expected
        await book.open(balance)
        await held


async def test_affinity_keys_stay_put_as_replicas_come_and_go(book, client):
    async def homes():
        return {key: (await ledger.who.options(affinity=str(key))())[0] for key in range(60)}

    ledger = await deploy(book, small(replicas=2))
    before = await homes()
    await client.scale("served", replicas=3)
    after = await homes()
    assert len(set(before.values())) == 2 and len(set(after.values())) == 3
    assert all(after[key] == before[key] or after[key] not in before.values() for key in before)


async def test_past_max_queued_callers_are_refused_at_once(book):
    ledger = await deploy(book, small().serving(concurrency=2, max_queued=3))
    calls = [asyncio.create_task(ledger.hold("full")) for _ in range(5)]
    assert await book.until_waiting("full", 2) == 2
    with pytest.raises(kt.Overloaded, match="max_queued=3"):
        await ledger.who()
    await book.open("full")
    assert await asyncio.gather(*calls) == [1] * 5


async def test_a_map_keeps_within_max_queued_and_leaves_room_for_others(book):
    ledger = await deploy(book, small().serving(concurrency=2, max_queued=4))
    await ledger.who()
    items = asyncio.ensure_future(ledger.hold.map(["paced"] * 60))
    await book.until_waiting("paced", 2)
    others = [asyncio.create_task(ledger.hold("paced")) for _ in range(3)]
    [refused], others = await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(refused.exception(), kt.Overloaded)
    async with kt.AsyncClient() as stranger:  # whose map finds the queue full
        same = await kt.Cls.from_name_async("served", client=stranger)
        late = asyncio.ensure_future(same.hold.options(affinity="key").map(["paced"] * 20))
        await asyncio.sleep(0)
        with pytest.raises(kt.Overloaded):
            await same.who()
        await book.open("paced")
        assert await late == [1] * 20
    assert await items == [1] * 60 and await asyncio.gather(*others) == [1] * 2


async def test_calls_that_time_out_in_the_queue_never_run():
    slow = await kt.cls(Fragile, name="served").to_async(small().serving(concurrency=1))
    async with slow.forever() as holder:
        await anext(holder)
        abandoned = [slow.note.options(timeout=0.05)(n) for n in range(20)]
        errors = await asyncio.gather(*abandoned, return_exceptions=True)
    assert {type(error) for error in errors} == {kt.CallTimeout}
    assert await slow.note("wanted") == ["wanted"]


async def test_a_replica_that_joins_takes_waiting_calls(book, client):
    ledger = await deploy(book, small().serving(concurrency=1))
    calls = asyncio.gather(ledger.hold("join"), ledger.hold("join"))
    await book.until_waiting("join")
    assert (await client.status("served")).queued == 1
    await client.scale("served", replicas=2)
    await book.until_waiting("join", 2)
    await book.open("join")
    await calls


async def test_num_proc_spreads_calls_over_processes(book):
    ledger = await deploy(book, small().serving(num_proc=2))
    assert len({pid for _, pid, *_ in await asyncio.gather(*(ledger.who() for _ in range(20)))}) == 2


async def test_a_call_that_would_wait_for_its_own_ancestor_is_refused(book):
    remote = await deploy(book, small().serving(concurrency=1), target=Recursive)
    with pytest.raises(kt.Overloaded, match="waits for this one"):
        await remote.call_self(remote)


async def test_it_scales_up_under_load_down_to_zero_and_wakes(book, client):
    compute = small().autoscale(
        min_scale=0,
        max_scale=3,
        target=1,
        window="2s",
        scale_down_delay="1s",
        scale_to_zero_pod_retention_period="1s",
    )
    ledger = await deploy(book, compute, "elastic")
    calls = asyncio.gather(*(ledger.hold("burst") for _ in range(20)))
    await book.until_waiting("burst", 6)
    status = await client.status("elastic")
    assert len(ready(status)) == 3 and status.autoscaler["current"] == 20 and status.autoscaler["reason"]
    await book.open("burst")
    await calls
    await status_when("elastic", lambda status: status.state == "idle" and not status.replicas)
    assert (await ledger.who())[2] == 1
    with pytest.raises(ValueError, match="autoscale"):
        await client.scale("elastic", replicas=2)


@pytest.mark.parametrize("env_vars", [{}, {"NEW": "pods"}], ids=["same pods", "new pods"])
async def test_it_scales_up_while_a_deploy_is_stuck(client, env_vars):
    def elastic(**arguments):
        return small(**arguments).serving(concurrency=1).autoscale(min_scale=1, max_scale=2, target=1)

    book = await kt.cls(Book, name="stuck-book").to_async(small())
    ledger = await deploy(book, elastic(), "stuck")
    update = asyncio.create_task(deploy(book, elastic(env_vars=env_vars), "stuck", Gated))
    await book.until_waiting("start")
    calls = asyncio.gather(*(ledger.hold("burst") for _ in range(8)))
    await book.until_waiting("burst", 2)
    await book.open("burst")
    await calls
    await book.open("start")
    await update
    status = await client.status("stuck")
    assert [replica.revision for replica in ready(status)] == [2, 2]
    await asyncio.gather(ledger.teardown(), book.teardown())


async def test_an_unused_service_goes_after_its_inactivity_ttl(book, client):
    await deploy(book, small(inactivity_ttl="3s"), "fleeting")
    assert [status.state async for status in client.watch("fleeting")][-1] == "stopping"
