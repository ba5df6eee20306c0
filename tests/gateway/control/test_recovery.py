"""A local gateway that is killed or stopped, and the next one that takes over."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest

import aiokt as kt
from aiokt._client.client import default_client
from aiokt.wire.host.home import LocalHome
from aiokt.wire.host.processes import Process
from support.callers import session_of
from support.ledger import Book, Ledger, ready, status_when
from support.ranks import Ranks

pytestmark = pytest.mark.anyio


@pytest.fixture
async def client():
    async with kt.testing.gateway() as client:
        yield client


def gateway_process():
    return LocalHome(kt.config.home).gateway().process


async def until_logged(text):
    while text not in (kt.config.home / "local" / "gateway.log").read_text():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def kill_gateway():
    """Returns once the client has noticed, since whatever it sent before that would be lost."""
    process, session = gateway_process(), await default_client()._session()
    process.signal(signal.SIGKILL)
    await process.exited()
    await asyncio.wait([session.task])


class SlowToStart(Ledger):
    """In every replica but the first, the constructor waits until the test opens a pipe."""

    def __init__(self, version, folder):
        super().__init__(version)
        try:
            Path(folder, "first").touch(exist_ok=False)
        except FileExistsError:
            if not Path(folder, "open").exists():
                print("waiting")
                Path(folder, "pipe").read_text()


async def test_the_next_gateway_drops_an_ephemeral_service_unless_a_plain_deploy_took_it_over(client):
    async with kt.cls(Book).ephemeral(kt.Compute()) as taken, kt.cls(Book).ephemeral(kt.Compute()):
        await kt.cls(Book, name=taken.service_name).to_async(kt.Compute())
        await kill_gateway()
        async with kt.AsyncClient() as later:
            while len(left := await later.services()) > 1:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    assert [(status.name, status.state != "stopping") for status in left] == [(taken.service_name, True)]


async def test_a_killed_gateway_loses_its_calls_and_the_next_adopts_the_replicas(client):
    book = await kt.cls(Book).to_async(kt.Compute())
    ledger = await kt.cls(Ledger).to_async(kt.Compute(replicas=2), init_args={"version": 1, "book": book})
    before = await ledger.who.broadcast()
    held = asyncio.create_task(ledger.hold("never"))
    await book.until_waiting("never")

    await kill_gateway()
    with pytest.raises(kt.CallLost):
        await held

    status = await status_when("ledger", lambda status: len(ready(status)) == 2, client)
    assert (status.revision, status.desired_replicas, len(status.replicas)) == (1, 2, 2)
    after = await ledger.who.broadcast()
    assert after == {name: (name, pid, 1, count + 1) for name, (_, pid, _, count) in before.items()}
    assert await ledger.run(0) == 1  # the service's own handles work again too


class Drainable:
    async def hold_until_draining(self):
        print("holding")
        while not kt.context().draining:  # noqa: ASYNC110 - it has no event
            await asyncio.sleep(0.01)
        print("draining")
        await asyncio.Event().wait()

    async def is_draining(self):
        return kt.context().draining


async def test_a_drain_that_died_with_its_gateway_is_called_off(client):
    async def printed(text):
        async for line in client.logs("drainable", follow=True):
            if line.text == text:
                return line

    remote = await kt.cls(Drainable).to_async(kt.Compute())
    held = asyncio.create_task(remote.hold_until_draining())
    eviction = asyncio.create_task(client.terminate_replica("drainable", (await printed("holding")).replica))
    await printed("draining")
    await kill_gateway()
    await asyncio.gather(held, eviction, return_exceptions=True)
    await status_when("drainable", ready, client)
    assert not await remote.is_draining()


async def test_a_killed_gateway_costs_a_map_only_its_running_items_and_a_few_more(client):
    book = await kt.cls(Book).to_async(kt.Compute())
    compute = kt.Compute().serving(concurrency=2)
    ledger = await kt.cls(Ledger).to_async(compute, init_args={"version": 1, "book": book})
    mapped = asyncio.ensure_future(ledger.hold.map(["shut"] * 200, return_exceptions=True))
    await book.until_waiting("shut", 2)
    await status_when("ledger", lambda status: status.queued == 198, client)  # the autoscaler sees them all

    await kill_gateway()
    await status_when("book", ready)
    await book.options(retries=3).open("shut")
    results = await mapped
    assert [type(result) for result in results[:10]] == [kt.CallLost] * 10 and results[10:] == [1] * 190


@pytest.mark.parametrize("env_vars", [{}, {"NEW": "pods"}], ids=["same pods", "new pods"])
async def test_the_next_gateway_finishes_a_rollout(client, tmp_path, env_vars):
    os.mkfifo(tmp_path / "pipe")
    ledger = await kt.cls(Ledger).to_async(kt.Compute(replicas=2), init_args={"version": 1})
    deploy = asyncio.create_task(
        kt.cls(SlowToStart, name="ledger").to_async(
            kt.Compute(replicas=2, env_vars=env_vars), init_args={"version": 2, "folder": str(tmp_path)}
        )
    )
    async for line in client.logs("ledger", follow=True):
        if line.text == "waiting":
            break
    (tmp_path / "open").touch()
    await kill_gateway()
    with pytest.raises(kt.TransientError):
        await deploy

    await status_when(
        "ledger", lambda s: [(r.state, r.revision) for r in s.replicas] == [("ready", 2)] * 2, client
    )
    assert {answer[2] for answer in (await ledger.who.broadcast()).values()} == {2}


async def test_a_gateway_that_is_asked_to_stop_lets_running_calls_end_and_costs_a_map_nothing(client):
    def wait_at(pipe):
        print("waiting")
        return pipe and Path(pipe).read_text()

    pipe = kt.config.home / "pipe"
    os.mkfifo(pipe)
    remote = await kt.fn(wait_at, name="waiter").to_async(kt.Compute())
    call = asyncio.create_task(remote(str(pipe)))
    async for _ in client.logs("waiter", follow=True):
        break
    process = gateway_process()
    process.signal(signal.SIGTERM)
    await until_logged("draining")
    mapped = asyncio.ensure_future(remote.map([None] * 100))
    gate = (await session_of(remote)).limiters["waiter"]
    while len(gate._throttle.held) < 100:  # noqa: ASYNC110 - those that were refused come back
        await asyncio.sleep(0.02)
    await asyncio.to_thread(pipe.write_text, "finished")
    assert await call == "finished"
    await process.exited()
    assert await mapped == [None] * 100


async def test_what_outlasts_a_polite_stop_is_lost_and_never_said_to_be_unstarted_or_over(client):
    def hold(_):
        print("holding")
        threading.Event().wait()

    remote = await kt.fn(hold, name="holder").to_async(kt.Compute())
    call, mapped = asyncio.create_task(remote(1)), asyncio.ensure_future(remote.map([1]))
    lines, states = client.logs("holder", follow=True), client.watch("holder")
    await asyncio.gather(anext(states), anext(lines))
    await anext(lines)
    process = gateway_process()
    process.signal(signal.SIGTERM)

    async def to_its_end(items):
        async for item in items:
            assert getattr(item, "state", None) != "stopping"

    ends = await asyncio.gather(call, mapped, to_its_end(lines), to_its_end(states), return_exceptions=True)
    await process.exited()
    assert [type(end) for end in ends] == [kt.CallLost] * 4


async def test_items_queued_at_a_gateway_that_stops_go_to_the_next(client):
    book = await kt.cls(Book).to_async(kt.Compute())
    await client.scale("book", replicas=0)
    mapped = asyncio.ensure_future(book.write.map(range(5), return_exceptions=True))
    await status_when("book", lambda status: status.queued == 5, client)
    process = gateway_process()
    process.signal(signal.SIGTERM)
    await process.exited()
    async with kt.AsyncClient() as later:
        await later.scale("book", replicas=1)
    assert await mapped == [None] * 5


async def test_a_record_from_a_later_release_is_left_alone(client):
    await kt.cls(Book).to_async(kt.Compute())
    record = kt.config.home / "local" / "services" / "default" / "book"
    await kill_gateway()
    record.write_bytes(later := record.read_bytes().replace(b'"format": 1', b'"format": 99'))
    with pytest.raises(kt.ServiceNotFound, match="later release"):
        await kt.cls(Book).to_async(kt.Compute())
    assert record.read_bytes() == later


async def a_gang():
    compute = kt.Compute().distribute("pytorch", workers=2, num_proc=1)
    gang = await kt.cls(Ranks).to_async(compute)
    return gang, await gang.who()


@pytest.mark.parametrize("gateway_dies", [False, True])
async def test_no_rank_starts_again_while_an_old_one_could_be_met(client, gateway_dies):
    gang, (head, other) = await a_gang()
    slow_pod = psutil.Process(head["server"])
    slow_pod.suspend()
    try:
        os.kill(other["pid"], signal.SIGKILL)
        await status_when(gang.service_name, lambda status: "every rank has ended" in str(status), client)
        if gateway_dies:
            await kill_gateway()
    finally:
        slow_pod.resume()
    await status_when(gang.service_name, lambda status: len(ready(status)) == 2, client)
    assert await gang.all_reduce() == [1, 1]


async def test_the_next_gateway_restarts_a_gang_that_lost_a_rank_meanwhile(client):
    gang, (head, other) = await a_gang()
    rank = Process.of(other["pid"])
    await kill_gateway()
    rank.signal(signal.SIGKILL)
    await rank.exited()
    await status_when(gang.service_name, lambda status: "restarting every rank" in str(status), client)
    assert await gang.all_reduce() == [1, 1]
    assert (await gang.who())[0]["pid"] != head["pid"]
