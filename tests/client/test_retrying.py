"""kt.Retry, backoff and run_timeout, with the target in this process."""

import asyncio
import time

import pytest

import aiokt as kt
from aiokt.wire.calls.retrying import Rerun, is_retriable, overran, rerun_after
from aiokt.wire.codecs.failures import pack_failure
from support.waiters import Waiter

pytestmark = pytest.mark.anyio


@pytest.fixture
async def waiter():
    handle = kt.testing.handle(Waiter)
    yield handle
    await handle.teardown()


async def test_retry_runs_calls_maps_and_streams_again_without_retries(waiter):
    assert await waiter.defer("call", 3) == 4
    assert await waiter.defer.map("abc", range(3)) == [1, 2, 3]
    assert [item async for item in waiter.items("stream", 2)] == [3]


async def test_a_stream_that_has_given_an_item_is_not_run_again(waiter):
    stream = waiter.items("stream", 0, then_defer=True)
    assert await anext(stream) == 1
    with pytest.raises(kt.Retry):
        await anext(stream)
    assert await waiter.count("stream") == 1


async def test_retry_waits_as_long_as_it_asks_but_not_past_the_timeout(waiter):
    start = time.monotonic()
    assert await waiter.defer("short", 1, after=0.1) == 2
    assert time.monotonic() - start > 0.09
    with pytest.raises(kt.CallTimeout):
        await waiter.options(timeout=0.2).defer("long", 1, after=3600)
    assert await waiter.count("long") <= 1


async def test_backoff_sets_the_pauses(waiter):
    eager = waiter.options(retries=40, retry_on=KeyError, backoff=(0, 0))  # by default, over 3 minutes
    assert await eager.fail("eager", 40) == 41
    with pytest.raises(kt.CallTimeout):
        await eager.options(backoff=(3600, 3600), timeout=0.3).fail("slow", 1)


async def test_an_attempt_that_overruns_uses_a_retry(waiter):
    with pytest.raises(kt.CallTimeout, match=r"run_timeout of 0\.05 s"):
        await waiter.options(run_timeout=0.05, timeout=3600, retries=2, backoff=(0, 0)).hang("a")
    assert await waiter.count("a") == 3


async def test_delay_is_only_for_jobs(waiter):
    with pytest.raises(ValueError, match="delay goes only with spawn"):
        await waiter.options(delay=5).count("a")
    with pytest.raises(ValueError, match="delay goes only with spawn"):
        await waiter.options(delay=5).count.map("a")


async def test_an_earlier_gateway_is_not_sent_what_it_would_ignore(waiter):
    await waiter.count("a")
    del (await waiter._service.client._session(waiter.namespace)).welcome["queueing"]
    try:
        for option in "priority", "run_timeout":
            with pytest.raises(kt.VersionMismatchError, match=option):
                await waiter.options(**{option: 1}).count("a")
    finally:
        (await waiter._service.client._session(waiter.namespace)).welcome["queueing"] = True


@pytest.mark.parametrize(
    "mistake", [{"after": -1}, {"after": "5"}, {"after": float("nan")}, {"after": float("inf")}]
)
def test_a_bad_pause_is_refused(mistake):
    with pytest.raises(ValueError, match="after must be a number of seconds"):
        kt.Retry(**mistake)


class Throttled(kt.Retry):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("error", "used", "expected"),
    [
        (kt.Retry(after=2.5), 9, Rerun(2.5, uses_retry=False)),
        (Throttled(), 9, Rerun(1.0, uses_retry=False)),
        (overran(1), 1, Rerun(0.0, uses_retry=True)),
        (overran(1), 2, None),
        (kt.WorkerCrashed(), 0, Rerun(0.0, uses_retry=True)),
        (KeyError(), 0, Rerun(0.0, uses_retry=True)),
        (kt.CallTimeout(), 0, None),
        (asyncio.InvalidStateError(), 0, None),
    ],
)
def test_the_decision_needs_only_the_packed_failure(error, used, expected):
    failure = pack_failure(error)
    retriable = is_retriable(failure, ["builtins:LookupError"])
    assert rerun_after(failure, retriable=retriable, used=used, retries=2, pauses=(0, 0)) == expected
