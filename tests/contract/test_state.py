"""Broadcasts, affinity and sessions, on two replicas of two workers each."""

import asyncio
import json
import os
import zlib

import pytest

import aiokt as kt
from support import policies
from support.callers import in_mode, small
from support.faults.copies import copy_of
from support.faults.waiting import status_when

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("backend")]


@pytest.fixture(scope="module")
async def policy(backend):
    with copy_of(policies) as module:
        policy = await kt.cls(module.Policy).to_async(small(replicas=2).serving(num_proc=2))
    yield policy
    await policy.teardown()


async def from_each_worker(policy, method):
    """Four sessions that are open at once have a worker each."""
    await policy.get.broadcast()  # which waits for those that restart
    async with policy.session() as a, policy.session() as b, policy.session() as c, policy.session() as d:
        assert len({(await each.step())[:2] for each in (a, b, c, d)}) == 4
        return [await each.method(method)() for each in (a, b, c, d)]


async def test_a_blocked_worker_keeps_its_keys_and_misses_no_broadcast(policy, client):
    keyed, flag = policy.options(affinity="episode"), f"unblock-{os.urandom(4).hex()}"
    replica, pid, steps = await keyed.step()
    blocking = asyncio.create_task(keyed.block(flag))
    await status_when(policy.service_name, lambda status: "blocking" in str(status.cause), client)
    step, everywhere = asyncio.create_task(keyed.step()), asyncio.create_task(policy.set.broadcast(1))
    assert len(await policy.get.options(partial=True).broadcast()) == 2
    assert not step.done() and not everywhere.done()

    await policy.compute.run_bash_async(f"touch {flag}")
    await blocking
    assert await step == (replica, pid, steps + 1)
    assert list((await everywhere).values()) == [1, 1]
    assert await from_each_worker(policy, "get") == [(1, 0)] * 4


async def test_a_session_keeps_its_worker_until_that_dies(policy):
    async with policy.options(retries=1).session() as episode:
        replica, pid, steps = await episode.step()
        later = await episode.step.starmap([()] * 5, concurrency=1)
        assert later == [(replica, pid, steps + n) for n in range(1, 6)]
        with pytest.raises(kt.WorkerCrashed, match="another service"):
            await episode.pass_on_a_crash()
        with pytest.raises(kt.SessionLost):
            await episode.options(retries=0).crash()
        assert list((await policy.set.broadcast(2)).values()) == [2, 2]
        with pytest.raises(kt.SessionLost):
            await episode.step()
    assert await from_each_worker(policy, "get") == [(2, 0)] * 4


async def test_a_replayed_value_reaches_a_later_worker_and_each_worker_once(policy):
    weights, before = os.urandom(3 * 1024**2), await from_each_worker(policy, "count_sets")
    await policy.set.options(replay=True).broadcast(3, weights)
    assert sum(await from_each_worker(policy, "count_sets")) == sum(before) + 4
    with pytest.raises(ValueError, match="no such version"):  # and so it is not kept
        await policy.set.options(replay=True).broadcast(-1)
    with pytest.raises(kt.WorkerCrashed):
        await policy.crash()
    assert await from_each_worker(policy, "get") == [(3, zlib.crc32(weights))] * 4

    await policy.set.options(replay=False).broadcast(4)
    with pytest.raises(kt.WorkerCrashed):
        await policy.crash()
    assert sorted(await from_each_worker(policy, "get")) == [(0, 0), (4, 0), (4, 0), (4, 0)]


async def test_a_replica_can_be_named(policy, command):
    for name in await policy.get.broadcast():
        one = policy.options(replica=name)
        assert {(await one.step())[0] for _ in range(4)} == set(await one.step.broadcast()) == {name}
        with in_mode(one, awaitable=False).step.session() as step:
            assert step()[0] == name
    printed = command("call", "--broadcast", "--replica", name, f"{policy.service_name}.step")
    assert list(json.loads(printed)) == [name]
    with pytest.raises(ValueError, match=f"has no replica 'other'; it has .*{name}"):
        await policy.options(replica="other").step()


async def test_options_that_could_not_be_honoured_are_refused(policy):
    for option in "partial", "replay":
        with pytest.raises(ValueError, match=f"{option}=True goes only with broadcast"):
            await policy.options(**{option: True}).get()
    with pytest.raises(ValueError, match="affinity"):
        policy.options(affinity="key").session()
    async with policy.session() as episode:
        with pytest.raises(ValueError, match="cannot broadcast"):
            await episode.get.broadcast()
        with pytest.raises(ValueError, match="job"):
            await episode.get.spawn()
        with pytest.raises(ValueError, match="no replica or affinity"):
            episode.options(replica="other")
