"""Calls made with `spawn`, which outlive their caller."""

import asyncio
import json
import uuid

import pytest

import aiokt as kt
from support.callers import in_mode, small
from support.chores import Chores, Stale, rank

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def chores(backend):
    handle = kt.cls(Chores).to(small(allowed_serialization=["msgpack", "pickle"]))
    yield in_mode(handle, awaitable=True)
    handle.teardown()


async def started(job):
    async for _ in job.logs():
        return job


async def test_a_job_has_a_state_logs_and_a_result(chores):
    job = await started(await chores.wait.spawn("first"))
    assert await job.status() == "running"
    with pytest.raises(kt.CallTimeout, match="goes on"):
        await job.result(timeout=0.01)
    await chores.open("first")
    assert await job.result() == await job.result(timeout=0) == 1
    assert [line.text async for line in job.logs()] == ["waiting at first", "through first"]
    await job.cancel()
    assert (await job.status(), job.attempts) == ("succeeded", 1)
    assert job.created <= job.started <= job.ended


async def test_a_blocking_handle_gives_blocking_jobs(chores):
    job = in_mode(chores, awaitable=False).echo.spawn(value={1: (2, 3)})
    assert (job.result(), job.status(), list(job.logs())) == ({1: (2, 3)}, "succeeded", [])


async def test_many_jobs_and_large_values(chores):
    values = [*range(300), bytes(range(256)) * 20_000]
    jobs = await asyncio.gather(*map(chores.echo.spawn, values))
    assert await asyncio.gather(*(job.result() for job in jobs)) == values


async def test_values_past_the_limit_go_through_the_data_store(chores):
    assert await (await chores.echo.spawn(large := bytes(17 * 2**20))).result() == large


async def test_an_id_names_one_job_for_every_client(chores):
    named = chores.options(job_id=(job_id := uuid.uuid4().hex))
    with pytest.warns(RuntimeWarning, match="other arguments"):
        first, again = await named.echo.spawn(1), await named.echo.spawn(2)
    assert (first.id, again.id, await again.result()) == (job_id, job_id, 1)
    with pytest.raises(ValueError, match="is taken"):
        await named.count.spawn("x")
    with pytest.raises(ValueError, match="only with spawn"):
        await named.echo(1)
    async with kt.AsyncClient() as client:
        assert await (await client.job(job_id)).result() == 1
        (newest,) = await client.jobs("chores", limit=1)
        assert (newest.id, newest.method, newest.state) == (job_id, "echo", "succeeded")
        with pytest.raises(kt.JobNotFound):
            await client.job("never spawned")


async def test_a_pickled_result_is_loaded_only_on_request(chores):
    job = await chores.echo.spawn(range(3), serialization="pickle")
    assert await job.result() == range(3)
    async with kt.AsyncClient() as client:
        with pytest.raises(kt.SerializationError, match="pickle"):
            await (await client.job(job.id)).result()
        assert await (await client.job(job.id, serialization="pickle")).result() == range(3)


async def test_only_the_named_errors_are_retried(chores):
    plain = await chores.options(retries=2).fail.spawn("plain", 1)
    with pytest.raises(Stale) as caught:
        await plain.result()
    assert "raise Stale" in caught.value.remote_traceback
    assert (await plain.status(), plain.attempts) == ("failed", 1)

    retrying = chores.options(retries=2, retry_on=LookupError)
    enough, too_few = await retrying.fail.spawn("enough", 2), await retrying.fail.spawn("too few", 3)
    assert await enough.result() == 3
    with pytest.raises(Stale):
        await too_few.result()
    assert await chores.count("too few") == 3


async def test_cancelling_and_a_timeout_reach_the_worker(chores):
    job = await started(await chores.wait.spawn("unwanted"))
    await job.cancel()
    assert await job.status() == "cancelled"
    with pytest.raises(kt.JobCancelled):
        await job.result()
    await chores.wait("unwanted cancelled")

    late = await chores.options(timeout=0.5, retries=3).wait.spawn("late")
    with pytest.raises(kt.CallTimeout, match="timeout"):
        await late.result()
    assert await late.status() == "failed"


async def test_generators_and_unknown_methods_fail_clearly(chores):
    with pytest.raises(TypeError, match="generator"):
        await chores.lines.spawn()
    with pytest.raises(TypeError, match="generator"):
        await (await chores.lines_by_surprise.spawn()).result()
    with pytest.raises(kt.MethodNotFound):
        await (await chores.missing.spawn()).result()


async def test_a_crash_uses_up_retries(chores):
    job = await chores.options(retries=1).crash.spawn()
    with pytest.raises(kt.WorkerCrashed):
        await job.result()
    assert (await job.status(), job.attempts) == ("failed", 2)


async def test_the_commands_read_cancel_and_list_jobs(chores, command):
    done, job = await chores.echo.spawn([1, "é"]), await started(await chores.wait.spawn("command"))
    assert json.loads(command("jobs", "result", done.id)) == [1, "é"]
    assert command("jobs", "logs", job.id) == "waiting at command\n"
    assert "Cancelled" in command("jobs", "cancel", job.id)
    rows = json.loads(command("jobs", "list", "chores", "--limit", "2", "--json"))
    assert [(row["id"], row["state"]) for row in rows] == [(job.id, "cancelled"), (done.id, "succeeded")]


async def test_jobs_wait_their_turn_and_end_with_their_service(backend):
    chores = await kt.cls(Chores, name="narrow").to_async(small().serving(concurrency=1))
    running = await started(await chores.wait.spawn("first"))
    skipped, late = await chores.wait.spawn("skipped"), await chores.options(timeout=0.1).echo.spawn(0)
    count, last = await chores.count.spawn("skipped"), await chores.wait.spawn("last")
    await skipped.cancel()
    with pytest.raises(kt.CallTimeout, match="queued"):
        await late.result()
    assert await count.status() == "queued"
    await running.cancel()
    assert await count.result() == 0

    await started(last)
    queued = await chores.echo.spawn(1)
    await chores.teardown()
    for job in last, queued:
        with pytest.raises(kt.JobCancelled, match="torn down"):
            await job.result()
    assert await count.result() == 0


async def test_a_distributed_job_gives_a_result_for_each_rank(backend):
    async with kt.fn(rank).ephemeral(small().distribute("spmd", workers=2, num_proc=2)) as gang:
        job = await gang.spawn()
        assert await job.result() == [0, 1, 2, 3]
        assert sorted([line.rank async for line in job.logs()]) == [0, 1, 2, 3]
        assert await (await gang.spawn(workers=[1])).result() == [2, 3]
        with pytest.raises(ValueError, match="out of range"):
            await (await gang.spawn(workers=[7])).result()
