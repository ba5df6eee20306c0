"""What jobs, batches and schedules are given, or give, is stored for as long as they are."""

import pytest

import aiokt as kt
from aiokt._client.client import default_client
from aiokt._client.data.access import DataAccess
from support.sharers import digest, noise

pytestmark = pytest.mark.anyio


async def is_stored(ref):
    try:
        opened = await DataAccess("default", default_client()).gateway("data.open", {"id": ref._id})
    except kt.DataLost:
        return False
    return {} in opened["holders"]


async def test_a_job_s_large_arguments_and_result_go_to_the_store_and_outlive_the_gateway(machine, sharer):
    data = noise(17 << 20)
    async with kt.AsyncClient() as brief:
        handle = await kt.Cls.from_name_async("sharer", client=brief)
        job_id = (await handle.echo.spawn(data)).id
    await machine.replace_gateway()
    job = await default_client().job(job_id)
    assert await job.result() == data
    await job.delete()
    with pytest.raises(kt.JobNotFound):
        await job.status()


async def test_a_job_keeps_a_ref_whose_pod_and_client_are_gone(deploy, sharer):
    maker = await deploy("maker")
    top, deep = [await maker.make.options(by_ref=True)(100_000, seed) for seed in (1, 2)]
    jobs = [await sharer.digest.options(delay=3600).spawn(top), await sharer.digest_nested.spawn([deep])]
    await top.delete_async()
    await maker.teardown()
    await jobs[0].cancel()
    assert await sharer.digest(top) == digest(noise(100_000, 1))
    assert await jobs[1].result() == [digest(noise(100_000, 2))]
    await jobs[0].delete()
    assert not await is_stored(top)


async def test_a_job_s_result_by_ref_is_stored_until_the_job_is_deleted(sharer):
    job = await sharer.make.options(by_ref=True).spawn(1000, 3)
    ref = await job.result()
    assert await is_stored(ref) and await sharer.digest(ref) == digest(noise(1000, 3))
    await job.delete()
    assert not await is_stored(ref)


async def test_a_result_beyond_the_quota_fails_its_job_and_says_why(sharer):
    job = await sharer.make_zeros.spawn(201 << 20)
    with pytest.raises(kt.LimitExceeded, match="quota"):
        await job.result()


async def test_a_batch_keeps_its_refs_and_knows_their_values_again(sharer):
    ref = await sharer.make.options(by_ref=True)(1000, 4)
    batch = await sharer.digest.spawn_map([ref] * 3, name="with refs")
    await ref.delete_async()
    assert await is_stored(ref)
    assert [each async for each in batch.results()] == [digest(noise(1000, 4))] * 3
    await sharer.digest.spawn_map([await kt.ref_async(noise(1000, 4))] * 3, name="with refs")
    with pytest.raises(ValueError, match="other inputs: input 0"):
        await sharer.digest.spawn_map([await kt.ref_async(noise(1000, 5))] * 3, name="with refs")
    await batch.delete()
    assert not await is_stored(ref)


async def test_a_schedule_keeps_its_refs(sharer):
    ref = await sharer.make.options(by_ref=True)(1000, 6)
    await sharer.digest.schedule("0 3 29 2 *", name="rare", args=[ref])
    await ref.delete_async()
    assert await is_stored(ref)
