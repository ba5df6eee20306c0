"""Retrying and deleting jobs, their options, and waiting on many."""

import asyncio
import warnings

import pytest

import aiokt as kt
from aiokt._client.connection import job_endings
from support.chores import Chores, Stale

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def client():
    with kt.testing.gateway() as client:
        yield client


@pytest.fixture(scope="module")
def chores(client):
    remote = kt.cls(Chores).to(kt.Compute())
    remote.async_ = True
    return remote


async def test_a_failed_job_is_retried_and_a_deleted_one_frees_its_id(client, chores):
    fail = chores.fail.options(job_id="flaky")
    job = await fail.spawn("flaky", 1)
    with pytest.raises(Stale):
        await job.result()
    await (await chores.echo.spawn(0)).result()
    failed = {each.id: each.state for each in await client.jobs("chores", state="failed")}
    assert "flaky" in failed and set(failed.values()) == {"failed"}
    await (await client.job("flaky")).retry()
    assert await job.result() == 2
    with pytest.raises(ValueError, match="succeeded; to run it again, delete it"):
        await job.retry()

    with warnings.catch_warnings(action="error"):
        await fail.spawn("flaky", 1)
    with pytest.warns(RuntimeWarning, match="flaky was spawned before with other arguments"):
        assert await (await fail.spawn("flaky", 0)).result() == 2
    await job.delete(), await job.delete()
    with pytest.raises(kt.JobNotFound):
        await job.result()
    assert await (await fail.spawn("flaky", 0)).result() == 3


async def test_deleting_a_running_job_stops_it(chores):
    job = await chores.wait.spawn("deleted")
    async for _ in job.logs():
        break
    await job.delete()
    await chores.wait("deleted cancelled")


async def test_a_target_s_retry_uses_none_of_the_retries(chores):
    job = await chores.postpone.options(retries=1, retry_on=Stale, backoff=(0, 0)).spawn("postponed", 2)
    assert (await job.result(), await job.status(), job.attempts) == (2, "succeeded", 4)


async def test_backoff_sets_the_pause(chores):
    job = await chores.fail.options(retries=1, retry_on=Stale, backoff=(7200, 7200)).spawn("paused", 1)
    while await job.status() and job.due is None:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    assert (job.state, job.attempts) == ("queued", 1) and job.due >= job.created + 3600
    await job.cancel()


async def test_run_timeout_limits_each_attempt(chores):
    job = await chores.wait.options(run_timeout=0.05, retries=1, backoff=(0, 0)).spawn("never")
    with pytest.raises(kt.CallTimeout, match=r"run_timeout of 0\.05 s"):
        await job.result()
    assert (await job.status(), job.attempts) == ("failed", 2)


async def test_one_spawn_that_is_refused_fails_no_other(chores):
    ids = "fine", "not\nfine", "fine too"
    first, refused, last = await asyncio.gather(
        *(chores.echo.options(job_id=id).spawn(id) for id in ids), return_exceptions=True
    )
    assert isinstance(refused, ValueError)
    assert [await first.result(), await last.result()] == ["fine", "fine too"]


async def test_any_number_of_waits_take_few_operations_and_hold_up_no_other(chores, monkeypatch):
    monkeypatch.setattr(job_endings, "_MERGED_FROM", 2)
    monkeypatch.setattr(job_endings, "_open", set())
    jobs = await asyncio.gather(*(chores.echo.options(delay=3600).spawn(n) for n in range(2100)))
    waits = []
    for job in jobs:
        waits.append(asyncio.ensure_future(job.result()))
        await asyncio.sleep(0)
    assert await (await chores.grow.spawn(100_000)).result() == bytes(100_000)
    assert len(job_endings._open) < 20
    for place in 0, 1000, -1:
        await jobs[place].cancel()
        with pytest.raises(kt.JobCancelled):
            await waits[place]
    for wait in waits:
        wait.cancel()
    await asyncio.wait(waits)
    await asyncio.gather(*(group._task for group in job_endings._open), return_exceptions=True)
    assert not job_endings._open
