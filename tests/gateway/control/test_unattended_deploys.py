"""Deploys that no one waits for, and canaries, across changes of a local gateway."""

import asyncio
import signal

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import aiokt as kt
from aiokt._client.connection.cursors import _LogCursor
from support.callers import small
from support.faults.machine import Machine
from support.ledger import Book, Gated, status_when
from support.versions import Faulty, GatedOnRequest

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def machine():
    async with Machine.scratch() as machine:
        yield machine


@pytest.fixture
async def client(machine):
    async with kt.AsyncClient() as client:
        yield client


async def deploy(name, version, compute=None, broken=False, **options):
    init_args = {"version": version, "broken": broken}
    return await kt.cls(Faulty, name=name).to_async(compute or small(), init_args=init_args, **options)


async def test_a_deploy_that_is_not_waited_for_outlives_its_deployer_and_its_gateway(machine, client):
    book = await kt.cls(Book, name="book").to_async(small())
    async with kt.AsyncClient() as deployer:
        init_args = {"version": 1, "book": book}
        await kt.cls(Gated, name="slow").to_async(small(), init_args=init_args, wait=False, client=deployer)
    await book.until_waiting("start")
    await machine.replace_gateway()
    with pytest.raises(kt.ServiceTimeoutError, match=r"has not ended in 0\.2 s, and goes on"):
        await client.wait("slow", timeout=0.2)
    await book.open("start")
    assert (await client.wait("slow")).revision == 1
    await asyncio.gather(client.teardown("slow"), book.teardown())


async def test_the_failure_of_a_first_one_is_kept_for_whoever_asks_later(machine, client):
    handle = await deploy("broken", 1, broken=True, wait=False)
    with pytest.raises(kt.ServiceHealthError, match="has never served, since revision 1 failed"):
        await handle.work()
    await status_when("broken", lambda status: not status.replicas)
    await machine.replace_gateway()
    assert (await client.status("broken")).state == "failed"
    with pytest.raises(kt.ServiceHealthError, match="version 1 is broken"):
        await client.wait("broken")

    handle = await deploy("broken", 2, wait=False)
    assert (await handle.work(), (await client.wait("broken")).failure) == (2, None)
    with pytest.raises(kt.ServiceHealthError, match="revision 1 of broken failed"):
        await client.wait("broken", revision=1)
    with pytest.raises(ValueError, match="no revision 7; its kept revisions are 1, 2"):
        await client.wait("broken", revision=7)
    await handle.teardown()


async def test_a_rollback_withdraws_one_and_its_waiter_is_told(machine, client):
    book = await kt.cls(Book, name="other-book").to_async(small())
    await deploy("withdrawn", 1)
    await kt.cls(Gated, name="withdrawn").to_async(
        small(), init_args={"version": 2, "book": book}, wait=False
    )
    await book.until_waiting("start")
    waiting = asyncio.create_task(client.wait("withdrawn"))
    assert (await client.rollback("withdrawn")).revision == 1
    with pytest.raises(kt.ServiceHealthError, match="rolled it back"):
        await waiting
    await asyncio.gather(client.teardown("withdrawn"), book.teardown())


@pytest.mark.parametrize("wait", [True, False])
async def test_a_deploy_that_was_joined_outlives_its_first_deployer(machine, client, monkeypatch, wait):
    book = await kt.cls(Book, name="joined-book").to_async(small())

    def begin(**options):
        remote, init_args = kt.cls(Gated, name="joined"), {"version": 1, "book": book}
        return asyncio.create_task(remote.to_async(small(), init_args, client=client, **options))

    first = begin()
    await book.until_waiting("start")
    joined, advance = asyncio.Event(), _LogCursor.advance

    def notice_join(cursor, item):
        if "position" in item:  # the gateway's first answer to a deploy
            joined.set()
        return advance(cursor, item)

    monkeypatch.setattr(_LogCursor, "advance", notice_join)
    retry = begin(if_changed=True, wait=wait)
    await joined.wait()
    first.cancel()
    await asyncio.wait([first])
    await client.status("joined")  # on the same connection as the cancel, and after it
    await book.open("start")
    await retry
    assert (await client.wait("joined")).revision == 1
    await asyncio.gather(client.teardown("joined"), book.teardown())


async def test_the_wait_for_a_revision_that_serves_is_not_held_up_by_a_later_deploy(machine, client):
    service = await deploy("mine", "old")
    await deploy("mine", "new", small().serving(update="canary"))
    assert (await client.wait("mine", revision=1, timeout=20)).revision == 1
    await service.teardown()


async def test_a_promotion_that_is_called_off_raises(machine, client):
    book = await kt.cls(Book, name="halted-book").to_async(small())
    remote = kt.cls(GatedOnRequest, name="halted")
    await remote.to_async(small(), {"version": 1, "book": book})
    await remote.to_async(small(replicas=2), {"version": 2, "book": book}, traffic=10)
    await book.write("the next replica waits")
    promotion = asyncio.create_task(client.promote("halted"))
    await book.until_waiting("start")
    await client.set_traffic("halted", 10)
    with pytest.raises(kt.Error, match="revision 2 of halted was not promoted"):
        await promotion
    await asyncio.gather(client.teardown("halted"), book.teardown())


async def sample_values(client, name):
    address = await client._locator.locate("default")
    async with httpx.AsyncClient(trust_env=False, headers={"X-Aiokt-Token": address.token}) as http:
        families = text_string_to_metric_families((await http.get(f"{address.url}/metrics")).text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {(each.labels["revision"], each.labels["role"]): each.value for each in samples}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
async def test_a_held_canary_keeps_its_pods_its_share_and_its_keys(machine, client, number):
    service = await deploy("held", "old")
    await deploy("held", "new", traffic=25)
    keys = [service.options(affinity=str(n)) for n in range(30)]
    before = [(await each.who())[:3] for each in keys]
    assert {answer[2] for answer in before} == {"old", "new"}
    async with machine.outage(number):
        asked = asyncio.gather(*(each.who() for each in keys))
    assert [answer[:3] for answer in await asked] == before

    on_canary = sum(answer[2] == "new" for answer in before)
    calls = {("1", "serving"): 30 - on_canary, ("2", "canary"): on_canary}
    assert await sample_values(client, "aiokt_revision_calls_total") == calls
    assert await sample_values(client, "aiokt_revision_call_duration_seconds_count") == calls
    shares = {("1", "serving"): 0.75, ("2", "canary"): 0.25}
    assert await sample_values(client, "aiokt_revision_traffic_ratio") == shares
    assert (await client.promote("held")).revision == 2
    await service.teardown()


async def test_the_next_gateway_judges_an_automatic_one(machine, client):
    service = await deploy("judged", "old")
    await deploy("judged", "bad", small().serving(update="canary"))
    await machine.replace_gateway()
    waiting = asyncio.create_task(client.wait("judged"))
    while not waiting.done():
        await asyncio.gather(*(service.work() for _ in range(20)), return_exceptions=True)
    with pytest.raises(kt.ServiceHealthError, match="calls failed"):
        await waiting
    await service.teardown()
