"""`map` and `starmap`: order, flow and failures."""

import asyncio
import itertools
import threading

import pytest

import aiokt as kt
from support.callers import in_mode, small

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def kit(backend, callees):
    return in_mode(kt.cls(callees.Kit, name="map").to(small()), awaitable=True)


async def numbers(n):
    for i in range(n):
        yield i


async def test_a_map_is_awaited_iterated_or_blocking(kit):
    expected = list(range(3000))
    assert await kit.echo.map(range(3000)) == expected
    assert [y async for y in kit.sync_echo.map(numbers(3000), concurrency=50)] == expected
    assert list(in_mode(kit, awaitable=False).echo.map(iter(expected), concurrency=7)) == expected
    assert await kit.echo.map([]) == []


async def test_several_inputs_go_side_by_side(kit):
    assert await kit.takes_reserved.map("ab", range(5)) == [("a", 0), ("b", 1)]
    assert await kit.takes_reserved.map(numbers(5), "ab") == [(0, "a"), (1, "b")]
    assert await kit.takes_reserved.starmap([(1, 2), [3]], with_inputs=True) == [
        ((1, 2), (1, 2)),
        ([3], (3, None)),
    ]


async def test_unordered_results_do_not_wait_for_a_slow_one(kit):
    await kit.mark("quick released")
    results = aiter(kit.hold.map(["slow", "quick"], ordered=False, with_inputs=True))
    assert await anext(results) == ("quick", "quick")
    await kit.mark("slow released")
    assert [pair async for pair in results] == [("slow", "slow")]


async def test_inputs_are_read_only_a_window_ahead(kit):
    read = itertools.count()
    await kit.mark("rest released")
    keys = ("head" if next(read) == 0 else "rest" for _ in itertools.count())
    results = aiter(kit.hold.map(keys, concurrency=5))
    first = asyncio.ensure_future(anext(results))
    await kit.until("rest started", 19)
    for _ in range(20):
        await kit.echo()
    assert await kit.times("rest started") == 19 and next(read) == 20
    await kit.mark("head released")
    assert await first == "head"
    await results.aclose()


async def test_leaving_the_loop_cancels_what_is_outstanding(kit):
    await kit.mark("first released")
    async for _ in kit.hold.map(itertools.chain(["first"], itertools.repeat("left")), concurrency=4):
        await kit.until("left started", 4)
        break
    await kit.until("left cancelled", 4)
    assert await kit.times("left started") == 4
    for _ in in_mode(kit, awaitable=False).hold.map(["first", "blocking", "blocking"]):
        await kit.until("blocking started", 2)
        break
    await kit.until("blocking cancelled", 2)


async def test_a_failure_says_which_input_it_was(kit):
    results = []
    with pytest.raises(ZeroDivisionError) as caught:
        async for result in kit.invert.map([1, 2, 0, 4]):
            results.append(result)
    assert results == [1, 0.5] and caught.value.__notes__[1:] == ["This was input 2 of the map: 0"]


async def test_an_item_that_fails_or_cannot_be_sent_fails_alone(kit):
    results = await kit.invert.map([1, 0, threading.Lock(), 4], return_exceptions=True)
    assert [type(result) for result in results] == [float, ZeroDivisionError, kt.SerializationError, float]


async def test_inputs_that_are_cancelled_do_not_pass_for_ended(kit):
    async def inputs():
        yield 1
        (cancelled := asyncio.get_running_loop().create_future()).cancel()
        yield await cancelled

    with pytest.raises(asyncio.CancelledError):
        await kit.echo.map(inputs())


async def test_an_error_of_the_inputs_follows_the_results_before_it(kit):
    results = []
    with pytest.raises(ZeroDivisionError):
        async for result in kit.echo.map((1 // x for x in [1, 1, 0]), return_exceptions=True):
            results.append(result)
    assert results == [1, 1]


async def test_retries_apply_to_each_item(kit):
    assert await kit.flaky.map(["a", "b"], [1, 2], retries=2) == [2, 3]


async def test_results_flow_while_the_inputs_wait(kit):
    queue = asyncio.Queue()

    async def feedback():
        yield 0
        while (result := await queue.get()) < 3:
            yield result + 1

    seen = []
    async for result in kit.echo.map(feedback()):
        seen.append(result)
        queue.put_nowait(result)
    assert seen == [0, 1, 2, 3]


def test_a_blocking_map_reads_its_inputs_in_the_callers_thread(kit):
    echo = in_mode(kit, awaitable=False).echo
    assert set(echo.map(threading.get_ident() for _ in range(50))) == {threading.get_ident()}
    assert list(echo.map(echo.map(map(echo, range(50)), concurrency=3))) == list(range(50))


async def test_progress_counts_results_and_failures(kit, capsys):
    await kit.invert.map([1, 0, 2], return_exceptions=True, progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "3/3" in err and "1 failed" in err and "/s" in err


async def test_misuse_is_named(kit):
    with pytest.raises(ValueError, match="concurrency"):
        kit.echo.map([1], concurrency=0)
    with pytest.raises(TypeError, match="no option 'timeout'; it takes concurrency"):
        kit.echo.map([1], timeout=1)
    with pytest.raises(TypeError, match="generator"):
        kit.count.map([1])
    with pytest.raises(TypeError, match="async for"):
        list(kit.echo.map([1]))
    with pytest.raises(TypeError, match="tuple of arguments"):
        await kit.echo.starmap([1])
