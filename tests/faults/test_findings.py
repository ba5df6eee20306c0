"""Small tests of what long fault runs and fuzzing have found."""

import gc
import weakref

import pytest

import aiokt as kt
from aiokt._client.calls.call import CallState
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.spec import Autoscaling


def test_a_number_too_large_for_a_float_is_named():
    with pytest.raises(ValueError, match=r"Autoscaling\.window is too large"):
        dataclass_codec.load(Autoscaling, {"window": 10**400})


@pytest.mark.anyio
async def test_a_call_that_was_sent_again_frees_its_values_without_the_collector():
    failures = [kt.Overloaded("not now")]

    async def flaky():
        if failures:
            raise failures.pop()

    def calls_held():
        return {each for each in gc.get_objects() if type(each) is CallState}

    remote = kt.testing.handle(flaky).options(retries=1)
    gc.disable()
    try:
        before = calls_held()  # held, so that the end of an earlier call changes nothing
        await remote()
        assert not failures and calls_held() == before
    finally:
        gc.enable()
        await remote.teardown()


@pytest.mark.anyio
async def test_nothing_keeps_a_closed_clients_session(site):
    async def visit():
        async with kt.AsyncClient() as client:
            await (await kt.Cls.from_name_async("kit", client=client)).echo()
            return weakref.ref(await client._session())

    session = await visit()
    await site.kit.echo()  # by which time its connection has closed
    gc.collect()
    assert session() is None
