"""`kt.testing`: handles that run in this process, and a private gateway."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import aiokt as kt
from aiokt._client.connection.local import gateway_status
from aiokt._client.data.leases import client_of
from support import odd_targets
from support.pods import lives
from support.web_apps import Calculator

pytestmark = pytest.mark.anyio

LIFE = []


@dataclass
class Point:
    x: int


class Store:
    def __init__(self, items, calculator=None):
        self.items, self.calculator = items, calculator

    async def __aenter__(self):
        LIFE.append("entered")

    async def __aexit__(self, *_):
        LIFE.append("exited")

    def add(self, item):
        self.items.append(item)
        return self.items

    def count(self):
        yield from range(3)

    async def squares(self):
        for item in self.items:
            yield await self.calculator.square(item)

    @kt.batched
    def shift(self, points: list[Point]):
        return [point.x + 1 for point in points]


async def test_values_and_errors_are_really_serialized():
    def double(values):
        values *= 2
        return values

    remote, array = kt.testing.handle(double), np.ones(1_000_000)
    assert (await remote(array)).sum() == 2 * array.sum() == 2_000_000
    with pytest.raises(kt.SerializationError, match=r"args\[0\]"):
        await remote(threading.Lock())
    with pytest.raises(TypeError) as caught:
        await remote(None)
    assert "values *= 2" in caught.value.remote_traceback
    with pytest.raises(kt.SerializationError, match="pickle"):
        await remote.options(serialization="pickle")(1)
    assert await kt.testing.handle(lambda f: f(), serialization="pickle")(lambda: 7) == 7


async def test_a_class_lives_from_its_first_call_to_its_teardown():
    LIFE.clear()
    items = [1]
    store = kt.testing.handle(Store, {"items": items, "calculator": kt.testing.handle(Calculator)})
    assert (await store.add(2), items, LIFE) == ([1, 2], [1], ["entered"])
    assert [n async for n in store.count()] == [0, 1, 2]
    async with store.squares() as squares:
        assert [n async for n in squares] == [1, 4]
    assert await store.shift.options(serialization="json")({"x": 1}) == 2
    with pytest.raises(kt.MethodNotFound):
        await store.items()
    await store.teardown()
    assert LIFE == ["entered", "exited"]
    with pytest.raises(kt.ServiceNotFound):
        await store.add(3)


async def test_a_failing_constructor_is_a_startup_error():
    with pytest.raises(kt.StartupError, match="items"):
        await kt.testing.handle(Store).add(1)


async def test_map_broadcast_options_and_context():
    calculator = kt.testing.handle(Calculator)
    assert await calculator.square.map(range(3000)) == [x * x for x in range(3000)]
    assert list((await calculator.square.broadcast(3)).values()) == [9]
    who = kt.testing.handle(lambda: (kt.context().request_id, kt.context().model_id))
    assert await who.options(request_id="r", model_id="m")() == ("r", "m")


async def test_timeouts_and_cancelling_reach_an_instance():
    calculator = Calculator()
    remote = kt.testing.handle(calculator)
    call = asyncio.create_task(remote.hang("a"))
    await calculator.until("a-started")
    call.cancel()
    await calculator.until("a-cancelled")
    with pytest.raises(kt.CallTimeout):
        await remote.hang.options(timeout=0.01)("b")


def test_a_blocking_handle():
    store = kt.testing.handle(Store, {"items": []}, async_=False)
    assert (store.add("a"), list(store.count())) == (["a"], [0, 1, 2])


async def outcome(call):
    try:
        answer = await call()
        return [item async for item in answer] if hasattr(answer, "__aiter__") else answer
    except Exception as error:
        return type(error), str(error)


async def test_a_handle_and_a_worker_agree():
    async def outcomes(odd):
        names = "task", "future", "awaitable", "nested", "thread_state", "exits", "stops", "cancels"
        found = {name: await outcome(getattr(odd, name)) for name in names}
        found["late"] = (await outcome(odd.ignores_its_timeout.options(timeout=0.05)))[0]
        found["large"] = await odd.size(bytes(3_000_000))
        return found

    async with kt.testing.gateway():
        deployed = await outcomes(await kt.cls(odd_targets.Odd).to_async(kt.Compute()))
        with pytest.raises(kt.StartupError) as refused:
            await kt.cls(odd_targets.CannotEnter).to_async(kt.Compute())
    assert (deployed["task"], deployed["future"], deployed["awaitable"], deployed["nested"]) == (1, 2, 3, 4)
    assert await outcomes(kt.testing.handle(odd_targets.Odd)) == deployed
    with pytest.raises(kt.StartupError, match="Entering CannotEnter failed: SystemExit: 3") as caught:
        await kt.testing.handle(odd_targets.CannotEnter).work()
    assert str(caught.value) in str(refused.value) and "sys.exit(3)" in caught.value.remote_traceback


async def test_nothing_limits_sync_calls_and_teardown_ends_their_threads():
    barrier, threads = threading.Barrier(50), []

    def meet():
        threads.append(threading.current_thread())
        return barrier.wait(60)

    remote = kt.testing.handle(meet)
    assert sorted(await asyncio.gather(*(remote() for _ in range(50)))) == list(range(50))
    await remote.teardown()
    for thread in threads:
        await asyncio.to_thread(thread.join)


async def test_calls_wait_in_order_for_a_slow_start_and_may_give_up():
    entering, may_enter, seen = asyncio.Event(), asyncio.Event(), []

    class Slow(contextlib.AsyncExitStack):
        async def __aenter__(self):
            entering.set()
            await may_enter.wait()

        async def note(self, item, padding=b""):
            seen.append(item)

    slow = kt.testing.handle(Slow)
    calls = [asyncio.create_task(slow.note(n)) for n in range(3)]
    await entering.wait()
    with pytest.raises(kt.CallTimeout):
        await slow.note.options(timeout=0.01)("late")
    calls.append(asyncio.create_task(slow.note(3, bytes(3_000_000))))
    may_enter.set()
    await asyncio.gather(*calls)
    assert seen == [0, 1, 2, 3]


async def test_teardown_ends_calls_that_run_or_wait():
    entering, calculator = asyncio.Event(), Calculator()

    class Stuck(contextlib.AsyncExitStack):
        async def __aenter__(self):
            entering.set()
            await asyncio.Event().wait()

        def work(self): ...

    stuck, remote = kt.testing.handle(Stuck), kt.testing.handle(calculator)
    calls = asyncio.gather(stuck.work(), remote.hang("a"), return_exceptions=True)
    await asyncio.gather(entering.wait(), calculator.until("a-started"))
    await asyncio.gather(stuck.teardown(), remote.teardown(), calculator.until("a-cancelled"))
    assert [type(error) for error in await calls] == [kt.CallLost, kt.CallLost]


def test_a_handle_serves_one_loop_after_another_and_leaves_the_process_as_it_was():
    program = """if True:
        import asyncio, gc, logging, os, signal, sys, threading, aiokt as kt

        def state():
            hooks = sys.stdout, sys.stderr, sys.breakpointhook, sys.modules["__main__"], logging.root.level
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            place = os.getcwd(), list(sys.path), list(sys.argv), dict(os.environ), repr(kt.context())
            return hooks, handlers, place, gc.get_freeze_count()

        async def add(item):
            return await items.add(item)

        class Items(list):
            def add(self, item):
                threads.append(threading.current_thread())
                self.append(item)
                return list(self)

        before, threads = state(), []
        items = kt.testing.handle(Items)
        print(asyncio.run(add(1)), asyncio.run(add(2)), state() == before)
        for thread in threads:
            thread.join()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("[1] [1, 2] True\n", "")


async def test_a_private_gateway_hides_the_configured_one_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("AIOKT_BACKEND", "kubernetes")
    usual = kt.config.home
    async with kt.testing.gateway() as client:
        home = kt.config.home
        remote = await kt.fn(os.getpid).to_async(kt.Compute())
        pids = [await remote(), gateway_status(home)["pid"]]
        assert all(map(lives, pids))
        assert [status.name for status in await client.services()] == [remote.service_name]
        with kt.testing.gateway() as inner:
            assert await inner.services() == []
        owner = (await kt.ref_async(1))._state["owner"]
        assert client_of(owner) is client
    assert client_of(owner) is None
    assert (kt.config.home, kt.config.backend) == (usual, "kubernetes")
    assert not home.exists()
    assert not any(map(lives, pids))


class Shop:
    def session(self):
        return "the shop's own"

    def price(self):
        return 3


async def test_sessions_and_replays_work_and_a_method_called_session_wins():
    shop = kt.testing.handle(Shop)
    assert await shop.session() == "the shop's own"
    async with shop.method("price").session() as price:
        assert await price() == 3
    assert list((await shop.price.options(replay=True).broadcast()).values()) == [3]
