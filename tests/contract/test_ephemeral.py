"""What ends an ephemeral service, and what makes it last."""

import asyncio

import pytest

import aiokt as kt
from support.callers import python, service_names, small

pytestmark = pytest.mark.anyio


async def test_an_ephemeral_service_outlasts_another_client_that_updates_it(backend, callees):
    async with kt.cls(callees.Kit).ephemeral(small()) as kit:
        async with kt.AsyncClient() as visitor:
            await visitor.rollback(kit.service_name, revision=1)
        assert await kit.echo(1) == 1
    assert kit.service_name not in await service_names()


async def test_a_plain_deploy_over_an_ephemeral_service_outlasts_its_block_and_its_client(backend, callees):
    async with kt.AsyncClient() as owner:
        bystander = await kt.fn(callees.add).ephemeral(small(), client=owner).__aenter__()
        async with kt.cls(callees.Kit).ephemeral(small(), client=owner) as kit:
            lasting = await kt.cls(callees.Kit, name=kit.service_name).to_async(small())
        assert await lasting.echo(1) == 1
    while bystander.service_name in await service_names():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert await lasting.echo(2) == 2
    await lasting.teardown()


async def test_a_plain_deploy_that_fails_leaves_a_service_ephemeral(backend, callees):
    async with kt.cls(callees.Kit).ephemeral(small()) as kit:
        with pytest.raises(kt.StartupError, match="nonsense"):
            await kt.cls(callees.Kit, name=kit.service_name).to_async(small(), init_args={"nonsense": 1})
    assert kit.service_name not in await service_names()


async def test_adding_an_image_step_leaves_a_service_ephemeral(backend, callees, tmp_path):
    (tmp_path / "late.txt").write_text("late")
    async with kt.cls(callees.Kit).ephemeral(small()) as kit:
        await kit.compute.rsync_async(tmp_path / "late.txt")
        assert await kit.echo(1) == 1
    assert kit.service_name not in await service_names()


async def test_an_ephemeral_service_ends_with_its_process(backend, tmp_path):
    source = """
        import aiokt as kt

        factor = 3
        remote = kt.fn(lambda x: x * factor).ephemeral(kt.Compute(cpus="10m")).__enter__()
        print(remote(2), remote.service_name)
        """
    result, name = python(tmp_path, source, name=None).stdout.split()
    assert result == "6" and name.startswith("lambda-")
    async with kt.AsyncClient() as client:
        # Sooner than the 30 seconds that the gateway gives a client that left without a word.
        async with asyncio.timeout(25):
            while any(s.name == name and s.state != "stopping" for s in await client.services()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
