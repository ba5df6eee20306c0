"""A local gateway that is killed or stopped, and the next one that takes over."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from aiokt.wire.host.processes import Process
from support.ledger import Book, Ledger, ready, status_when
from support.ranks import Ranks

pytestmark = pytest.mark.anyio


@pytest.fixture
async def client():
    async with kt.testing.gateway() as client:
        yield client


def gateway_process():
    return LocalHome(kt.config.home).gateway().process


@contextlib.asynccontextmanager
async def gateway_away():
    """No client can start the next one until the block ends."""
    with contextlib.ExitStack() as stack:
        await asyncio.to_thread(stack.enter_context, LocalHome(kt.config.home).lock("start"))
        process = gateway_process()
        process.signal(signal.SIGKILL)
        await process.exited()
        yield


async def kill_gateway():
    async with gateway_away():
        pass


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


async def test_a_plain_deploy_that_took_an_ephemeral_service_over_holds_under_the_next_gateway(client):
    async with kt.AsyncClient() as owner:
        taken = await kt.cls(Book).ephemeral(kt.Compute(), client=owner).__aenter__()
        await kt.cls(Book).ephemeral(kt.Compute(), client=owner).__aenter__()
        await kt.cls(Book, name=taken.service_name).to_async(kt.Compute())
        await kill_gateway()
        assert len(await owner.services()) == 2
    while len(left := await client.services()) > 1:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    assert [(status.name, status.state != "stopping") for status in left] == [(taken.service_name, True)]


async def test_the_next_gateway_adopts_the_replicas_and_their_calls(client):
    book = await kt.cls(Book).to_async(kt.Compute())
    ledger = await kt.cls(Ledger).to_async(kt.Compute(replicas=2), init_args={"version": 1, "book": book})
    before = await ledger.who.broadcast()
    held = asyncio.create_task(ledger.hold("later"))
    await book.until_waiting("later")

    await kill_gateway()
    await book.open("later")
    assert await held == 1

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
    with pytest.raises(kt.CallLost):
        await eviction
    await status_when("drainable", ready, client)
    assert not await remote.is_draining() and not held.done()
    held.cancel()


async def test_a_killed_gateway_costs_a_map_nothing(client):
    book = await kt.cls(Book).to_async(kt.Compute())
    compute = kt.Compute().serving(concurrency=2)
    ledger = await kt.cls(Ledger).to_async(compute, init_args={"version": 1, "book": book})
    mapped = asyncio.ensure_future(ledger.hold.map(["shut"] * 200, return_exceptions=True))
    await book.until_waiting("shut", 2)
    await status_when("ledger", lambda status: status.queued == 198, client)  # the autoscaler sees them all

    await kill_gateway()
    await book.open("shut")
    assert await mapped == [1] * 200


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
    await deploy

    await status_when(
        "ledger", lambda s: [(r.state, r.revision) for r in s.replicas] == [("ready", 2)] * 2, client
    )
    assert {answer[2] for answer in (await ledger.who.broadcast()).values()} == {2}


async def test_a_gateway_that_is_asked_to_stop_leaves_calls_tails_and_watches_to_the_next(client):
    def wait_at(pipe):
        print("waiting" if pipe else "passing")
        return pipe and Path(pipe).read_text()

    pipe = kt.config.home / "pipe"
    os.mkfifo(pipe)
    remote = await kt.fn(wait_at, name="waiter").to_async(kt.Compute())
    call = asyncio.create_task(remote(str(pipe)))
    lines, states = client.logs("waiter", follow=True), client.watch("waiter")
    await asyncio.gather(anext(states), anext(lines))
    process = gateway_process()
    process.signal(signal.SIGTERM)
    mapped = asyncio.ensure_future(remote.map([None] * 100))
    await process.exited()
    await asyncio.to_thread(pipe.write_text, "finished")
    assert await call == "finished" and await mapped == [None] * 100
    assert [(await anext(lines)).text for _ in range(100)] == ["passing"] * 100
    assert (await anext(states)).state != "stopping"
    await asyncio.gather(lines.aclose(), states.aclose())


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
    async with gateway_away():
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
    async with gateway_away():
        rank.signal(signal.SIGKILL)
        await rank.exited()
    await status_when(gang.service_name, lambda status: "restarting every rank" in str(status), client)
    assert await gang.all_reduce() == [1, 1]
    assert (await gang.who())[0]["pid"] != head["pid"]
