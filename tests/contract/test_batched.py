"""`@kt.batched` and `@kt.multiplexed` in a deployed service."""

import asyncio

import pytest

import aiokt as kt
from support.models import Models, totals

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def models(backend):
    return await kt.cls(Models).to_async(kt.Compute(cpus="10m", replicas=2))


async def test_remote_calls_share_a_batch_and_fail_alone(models):
    eights = models.eights.options(affinity="one replica")
    bad, *good = await asyncio.gather(*map(eights, range(-1, 15)), return_exceptions=True)
    assert (type(bad), str(bad)) == (ValueError, "bad -1")
    assert good == [(x, 8) for x in range(15)]


async def test_a_call_that_timed_out_has_left_the_batch(backend):
    async with kt.fn(totals).ephemeral(kt.Compute(cpus="10m")) as remote:
        with pytest.raises(kt.CallTimeout):
            await remote.options(timeout=0.2)(1000)
        assert await remote.map([1, 2, 3, 4]) == [10] * 4


@pytest.mark.parametrize("concurrency", [3, 4])
async def test_a_deploy_warns_of_batches_that_cannot_fill(backend, capfd, concurrency):
    compute = kt.Compute(cpus="10m").serving(concurrency=concurrency)
    await kt.fn(totals, name="unfilled").to_async(compute, stream_logs=False)
    warned = "totals is batched with max_size=4, but a process runs only 3" in (
        said := capfd.readouterr().err
    )
    assert warned == ("batched" in said) == (concurrency == 3)


async def test_a_wrong_count_is_a_clear_error(models):
    with pytest.raises(RuntimeError, match="returned 0 for a batch of 1"):
        await models.too_few(1)


async def test_a_json_caller_sends_one_declared_item(models):
    assert await models.shift.options(serialization="json")({"x": 1}) == 2


async def test_calls_go_to_the_replica_that_holds_the_model(models):
    homes = {name: await models.predict.options(model_id=name)() for name in "abcd"}
    assert [model for model, _ in homes.values()] == [*"ABCD"]
    for name in "aabbcdcdabdc" * 3:
        assert await models.predict.options(model_id=name)() == homes[name]
    assert sorted(name for loads in (await models.loads.broadcast()).values() for name in loads) == [*"abcd"]
