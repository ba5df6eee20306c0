"""Replayed values and sessions, through scaling, deploys and changes of gateway."""

import asyncio
import os
import pickle
import signal
import zlib

import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support import policies
from support.faults.copies import copy_of
from support.faults.waiting import status_when
from support.ledger import ready
from support.stubborn import Stubborn, abandon, when

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def client():
    async with kt.testing.gateway() as client:
        yield client


@pytest.fixture(scope="module")
def targets():
    with copy_of(policies) as module:
        yield module


@pytest.fixture
async def deploy(client, targets, tmp_path):
    async def deploy(compute, target=targets.Policy):
        return await kt.cls(target, name="policy").to_async(compute, init_args={"flags": str(tmp_path)})

    yield deploy
    await client.teardown("policy")


async def end_gateway(number):
    process = LocalHome(kt.config.home).gateway().process
    process.signal(number)
    await process.exited()


def draining(status):
    return [replica.name for replica in status.replicas if replica.state == "draining"]


async def test_a_replayed_value_outlasts_every_replica_its_gateway_and_a_deploy(client, deploy, targets):
    policy, weights = await deploy(kt.Compute()), os.urandom(20 * 1024**2)
    await policy.set.options(replay=True).broadcast(1, weights)
    await client.scale("policy", 0)
    await status_when("policy", lambda status: not status.replicas)
    await end_gateway(signal.SIGKILL)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(client.scale("policy", 1))
        async with policy.session() as first:
            assert await first.get() == (1, zlib.crc32(weights))

    async with policy.session() as episode:
        with pytest.raises(kt.StartupError, match=r"broadcast of set failed: TypeError.*replay=False"):
            await deploy(kt.Compute(), targets.Stricter)
        await episode.step()
        await deploy(kt.Compute(), targets.Renamed)
        with pytest.raises(kt.SessionLost):
            await episode.step()
    assert await policy.get() == (0, 0)
    await client.rollback("policy")
    assert await policy.get() == (1, zlib.crc32(weights))


async def test_a_broadcast_waits_for_a_restart_but_not_for_a_first_start(client, deploy, tmp_path):
    policy = await deploy(kt.Compute())
    (tmp_path / "slow").touch()
    scaling = asyncio.create_task(client.scale("policy", 2))
    await status_when("policy", lambda status: "loading" in str(status.cause))
    [first] = await policy.set.options(replay=True).broadcast(1)
    (tmp_path / "slow").unlink()
    await scaling
    assert list((await policy.get.broadcast()).values()) == [(1, 0)] * 2

    (tmp_path / "slow").touch()
    with pytest.raises(kt.WorkerCrashed):
        await policy.options(replica=first).crash()
    waiting = asyncio.create_task(policy.step.broadcast())
    [other] = await policy.set.options(partial=True, replay=True).broadcast(2)
    assert other != first and not waiting.done()
    (tmp_path / "slow").unlink()
    assert set(await waiting) == {first, other}
    assert list((await policy.get.broadcast()).values()) == [(2, 0)] * 2

    (tmp_path / "broken").touch()
    with pytest.raises(kt.WorkerCrashed):
        await policy.options(replica=first).crash()
    with pytest.raises(kt.ServiceHealthError, match=f"cannot reach {first}.*it is broken.*partial=True"):
        await policy.get.broadcast()


async def test_a_scale_down_waits_for_sessions_under_each_gateway(client, deploy):
    policy = await deploy(kt.Compute(replicas=2))
    async with policy.session() as a, policy.session() as b:
        before = [await each.step() for each in (a, b)]
        await client.scale("policy", 1)
        for number in signal.SIGKILL, signal.SIGTERM:
            await status_when("policy", draining)
            await end_gateway(number)
        status = await status_when("policy", lambda status: draining(status) and ready(status))
        assert len(status.replicas) == 2
        await policy.set.options(replay=True).broadcast(1)
        for each, (replica, pid, _) in zip((a, b), before, strict=True):
            travelled = pickle.loads(pickle.dumps(each))
            assert (await travelled.step(), await each.get()) == ((replica, pid, 2), (1, 0))
    await status_when("policy", lambda status: len(status.replicas) == 1)


async def test_a_session_holds_up_a_drain_only_for_drain_timeout(client, deploy):
    policy = await deploy(kt.Compute().serving(drain_timeout=0.1))
    async with policy.session() as episode:
        await client.terminate_replica("policy", (await episode.step())[0])
        with pytest.raises(kt.SessionLost):
            await episode.step()


async def test_a_session_goes_on_while_other_calls_wait_for_its_replica_to_be_replaced(client, deploy):
    policy = await deploy(kt.Compute())
    async with policy.session() as episode:
        replica, pid, _ = await episode.step()
        replacing = asyncio.create_task(client.terminate_replica("policy", replica))
        await status_when("policy", draining)
        waiting = asyncio.create_task(policy.step())
        await status_when("policy", lambda status: status.queued)
        assert await policy.set.options(replay=True).broadcast(1) == {replica: 1}
        assert await episode.step() == (replica, pid, 2)
    await replacing
    assert (await waiting)[0] != replica and await policy.get() == (1, 0)


async def test_a_stuck_worker_holds_up_no_partial_broadcast(client):
    compute = kt.Compute().serving(concurrency=1, num_proc=2, drain_timeout=0)
    async with kt.cls(Stubborn).ephemeral(compute) as remote:
        await abandon(remote)
        await status_when(remote.service_name, lambda status: "abandoned" in str(status.cause))
        assert await remote.pid.options(partial=True).broadcast()


async def test_a_replica_that_missed_a_broadcast_as_it_drained_is_not_taken_back(client, deploy, tmp_path):
    policy, flag = await deploy(kt.Compute(replicas=2)), tmp_path / "go"
    names = set(await policy.get.broadcast())
    held = asyncio.gather(*(policy.options(replica=name).wait(str(flag)) for name in names))
    await status_when("policy", lambda status: all(replica.in_flight for replica in status.replicas))
    await client.scale("policy", 1)
    [stale] = names - set(await policy.set.broadcast(1))
    await end_gateway(signal.SIGTERM)
    await client.scale("policy", 2)
    assert draining(await client.status("policy")) == [stale]
    flag.touch()
    await held


async def test_an_abandoned_call_does_not_cut_short_the_session_that_a_drain_waits_for(client):
    async with kt.cls(Stubborn).ephemeral(kt.Compute().serving(cancel_grace=0)) as remote:
        name = remote.service_name
        async with remote.session() as episode:
            pid = await episode.pid()
            await abandon(remote)
            status = await status_when(name, lambda status: status.replicas[0].abandoned)
            replacing = asyncio.create_task(client.terminate_replica(name, status.replicas[0].name))
            await status_when(name, draining)
            waiting = asyncio.create_task(remote.pid())
            await when(name, lambda status: status.queued)
            for _ in range(2):  # each takes as long as the stack that a worker gives before it is replaced
                await client.stacks(name)
            assert await episode.pid() == pid
        await replacing
        assert await waiting != pid
