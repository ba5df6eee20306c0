"""`kt.testing`: handles that run in this process, and a private gateway."""

import asyncio
import os
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import aiokt as kt
from aiokt._client.connection.local import gateway_status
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
    assert (kt.config.home, kt.config.backend) == (usual, "kubernetes")
    assert not home.exists()
    assert not any(map(lives, pids))
