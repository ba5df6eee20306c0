import asyncio
import contextvars
import inspect
import threading

import cloudpickle
import numpy as np
import pytest

from aiokt._serving import batched
from aiokt._serving.batching import _Queue
from support.turns import turns

pytestmark = pytest.mark.anyio

NEVER = 3600


@pytest.fixture(autouse=True)
async def nothing_is_left():
    yield
    await turns(5)
    assert not _Queue._busy


class Doubler:
    def __init__(self):
        self.batches = []
        self.gate = asyncio.Event()
        self.gate.set()

    @batched(max_size=3, max_wait=0)
    async def double(self, xs):
        self.batches.append(xs)
        await self.gate.wait()
        return [ValueError(x) if x < 0 else 2 * x for x in xs]


async def test_calls_are_gathered_in_order_up_to_the_size():
    model = Doubler()
    assert inspect.iscoroutinefunction(model.double)
    assert await asyncio.gather(*map(model.double, range(7))) == [0, 2, 4, 6, 8, 10, 12]
    assert model.batches == [[0, 1, 2], [3, 4, 5], [6]]


async def test_a_batch_waits_to_fill_and_then_starts_at_once():
    @batched(max_size=2, max_wait=NEVER)
    async def sizes(xs):
        return [len(xs)] * len(xs)

    first = asyncio.create_task(sizes(1))
    await turns()
    assert not first.done()
    assert (await sizes(2), await first) == (2, 2)


async def test_each_instance_has_its_own_batches_and_runs_one_at_a_time():
    one, other = Doubler(), Doubler()
    one.gate.clear()
    calls = asyncio.gather(*map(one.double, range(6)))
    assert await other.double(9) == 18
    assert (one.batches, other.batches) == ([[0, 1, 2]], [[9]])
    one.gate.set()
    await calls


async def test_an_exception_in_the_list_fails_only_its_item():
    model = Doubler()
    good, bad, also_good = await asyncio.gather(*map(model.double, [1, -5, 2]), return_exceptions=True)
    assert (good, repr(bad), also_good) == (2, "ValueError(-5)", 4)


@pytest.mark.parametrize(
    ("result", "message"),
    [([1], "returned 1 for a batch of 2"), (None, "returned NoneType"), ("ab", "returned str")],
)
async def test_a_wrong_result_fails_that_batch_only(result, message):
    results = [[1, 2], result]

    @batched(max_size=2, max_wait=NEVER)
    def predict(xs):
        return results.pop()

    *failures, third, fourth = await asyncio.gather(*map(predict, range(4)), return_exceptions=True)
    assert all("predict is batched" in str(failure) and message in str(failure) for failure in failures)
    assert (third, fourth) == (1, 2)


@pytest.mark.parametrize(("error", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
async def test_raising_fails_the_batch(error, seen):
    @batched
    def fail(xs):
        raise error

    assert list(map(type, await asyncio.gather(fail(1), fail(2), return_exceptions=True))) == [seen, seen]


async def test_a_sync_function_runs_in_a_thread_and_gets_a_list_for_each_parameter():
    @batched(max_size=2, max_wait=NEVER)
    def scale(xs, *, by=10):
        assert threading.current_thread() is not threading.main_thread()
        return np.array(xs) * np.array(by)

    assert await asyncio.gather(scale(1), scale(xs=2, by=3)) == [10, 6]
    with pytest.raises(TypeError, match=r"scale\(\): missing"):
        await scale()


async def test_a_cancelled_caller_leaves_the_batch():
    model = Doubler()
    model.gate.clear()
    calls = [asyncio.create_task(model.double(x)) for x in range(6)]
    await turns()
    calls[0].cancel()
    calls[4].cancel()
    model.gate.set()
    assert await asyncio.gather(*calls[1:4], calls[5]) == [2, 4, 6, 10]
    assert model.batches == [[0, 1, 2], [3, 5]]


async def test_a_batch_that_no_one_waits_for_is_cancelled():
    model = Doubler()
    model.gate.clear()
    calls = [asyncio.create_task(model.double(x)) for x in range(6)]
    await turns()
    for call in calls[:3]:
        call.cancel()
    await turns()
    assert model.batches == [[0, 1, 2], [3, 4, 5]]
    model.gate.set()
    assert await asyncio.gather(*calls[3:]) == [6, 8, 10]


async def test_a_batch_does_not_run_in_the_context_of_a_caller():
    caller = contextvars.ContextVar("caller", default=None)

    @batched(max_size=1)
    async def who(xs):
        return [caller.get()]

    caller.set("first")
    assert await who(1) is None


async def test_a_batched_closure_survives_pickling():
    @batched(max_wait=0)
    def negate(xs):
        return [-x for x in xs]

    assert await cloudpickle.loads(cloudpickle.dumps(negate))(3) == -3


async def test_misuse_is_refused_at_once():
    def yields(xs):
        yield xs

    for options in ({"max_size": 0}, {"max_size": 1.5}, {"max_wait": -1}, {"max_wait": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(options))):
            batched(**options)
    for function in (32, yields, lambda: [1], lambda *xs: [], lambda self: []):
        with pytest.raises(TypeError, match="@batched"):
            batched(function)
