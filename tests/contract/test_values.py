"""What arguments, results and errors look like on the other side."""

import asyncio
import datetime
import decimal
import pickle
import threading
import traceback
import uuid
from pathlib import Path

import pytest

import aiokt as kt
from support.callers import in_mode, session_of, small

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def kit(backend, callees):
    return in_mode(kt.cls(callees.Kit, name="values").to(small()), awaitable=True)


async def test_values_come_back_as_they_went(kit, callees):
    values = [
        None,
        (1, [2, (3,)]),
        {1: {"a"}, (2, 3): frozenset()},
        2**200,
        b"\0",
        1j,
        "lone \udc80",
        datetime.datetime(2024, 2, 29, tzinfo=datetime.UTC),
        decimal.Decimal("0.10"),
        uuid.UUID(int=5),
        Path("a/b"),
        callees.Point(1, 2),
        callees.Colour.RED,
    ]
    for value in values:
        assert repr(await kit.echo(value)) == repr(await kit.echo(value=value)) == repr(value)


async def test_json_gives_plain_data_and_pickle_must_be_allowed(kit):
    assert await kit.options(serialization="json").echo((1, {2: 3})) == [1, {"2": 3}]
    with pytest.raises(kt.SerializationError, match="'pickle' not allowed"):
        await kit.echo(1, serialization="pickle")


async def test_a_pickle_service_takes_any_object(backend, callees):
    service = kt.cls(callees.Kit, serialization="pickle")
    async with service.ephemeral(small(), init_args={"value": slice(1, 2)}) as kit:
        assert await kit.held() == slice(1, 2)
        found = await kt.Cls.from_name_async(kit.service_name)
        assert found.serialization == "pickle" and await found.echo(slice(3)) == slice(3)


async def test_an_unsendable_value_names_its_place(kit):
    with pytest.raises(kt.SerializationError, match=r"kwargs\['value'\]\[0\]"):
        await kit.echo(value=[threading.Lock()])
    with pytest.raises(kt.SerializationError, match=r"result\['lock'\]"):
        await kit.unsendable()


async def test_an_exception_keeps_its_class_attributes_and_frames(kit, callees):
    with pytest.raises(callees.TwoArguments) as caught:
        await kit.fail("two")
    assert caught.value.code == 7 and caught.value.pod_name == await kit.where()
    assert 'callees.py", line' in "".join(traceback.format_exception(caught.value))
    with pytest.raises(callees.OnlyKeywords) as caught:
        await kit.fail("keywords")
    assert caught.value.limit == 3
    with pytest.raises(TimeoutError, match="its own") as caught:
        kit.fail("timeout", async_=False)
    assert "in fail" in caught.value.remote_traceback


@pytest.mark.parametrize("what", ["exit", "cancelled", "local"])
async def test_what_cannot_be_raised_here_is_a_remote_error(kit, what):
    with pytest.raises(kt.RemoteError):
        await kit.fail(what)
    assert await kit.echo(1) == 1


async def test_big_values_hold_up_no_small_call(kit):
    for mebibytes in (2, 17, 120):
        value = bytes(range(256)) * (mebibytes << 12)
        big = asyncio.create_task(kit.echo(value))
        await asyncio.sleep(0)
        # It takes three round trips at the least, so the second of these goes while it is on its way.
        for _ in range(2):
            assert await kit.echo(1) == 1 and not big.done()
        assert await big == value


async def test_medium_arguments_wait_in_the_client_past_a_budget(kit):
    gate, value = (await session_of(kit)).limiters["values", 0], bytes(60_000)
    calls = [asyncio.create_task(kit.echo(value)) for _ in range(400)]
    await asyncio.sleep(0)
    assert gate.open == 400 and 16 << 20 <= gate._inline_bytes < 17 << 20
    assert await asyncio.gather(*calls) == [value] * 400


@pytest.mark.parametrize("serialization", ["msgpack", "json"])
async def test_a_handle_is_a_value_that_keeps_its_mode_and_options(kit, callees, serialization):
    echo = kit.options(serialization=serialization).echo
    patient = kit.options(retries=1, retry_on=KeyError)
    assert await (await echo(patient)).flaky(serialization, 1, transient=False) == 2
    assert (await echo(in_mode(kit, awaitable=False).echo))(3) == 3
    never_sent = await echo(kt.cls(callees.Kit, name="values"))
    assert list(never_sent.count(2)) == [0, 1]


async def test_a_pickled_handle_works_and_holds_no_token(kit):
    data = pickle.dumps(kit)
    assert (await session_of(kit)).address.token.encode() not in data
    assert await pickle.loads(data).echo(1) == 1


async def test_a_handle_can_be_in_init_args(kit, callees):
    async with kt.cls(callees.Kit).ephemeral(small(), init_args={"value": kit.echo}) as holder:
        assert await (await holder.held())("back") == "back"
