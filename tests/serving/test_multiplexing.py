import asyncio
import random
import weakref

import pytest

from aiokt import _context
from aiokt._serving import multiplexed, multiplexing
from support.turns import turns

pytestmark = pytest.mark.anyio


class Weights:
    def __init__(self, name):
        self.name = name


class Models:
    def __init__(self):
        self.loads = []
        self.alive = weakref.WeakSet()

    @multiplexed(max_models=2)
    async def load(self, model_id):
        self.loads.append(model_id)
        await asyncio.sleep(0)
        if model_id == "broken":
            raise FileNotFoundError(model_id)
        self.alive.add(weights := Weights(model_id))
        return weights


def call(models, *ids, until=None):
    """Use these models as a call in a worker would."""

    async def run():
        _context.current.set(object())
        names = [(await models.load(model_id)).name for model_id in ids]
        if until:
            await until.wait()
        return names

    return asyncio.create_task(run())


async def test_the_least_recently_used_model_goes_and_is_freed():
    models = Models()
    for model_id in "abacab":
        assert (await models.load(model_id)).name == model_id
    assert models.loads == [*"abcb"]
    await turns()
    assert {weights.name for weights in models.alive} == {"a", "b"}
    assert await Models().load("a") is not await models.load("a")


async def test_callers_share_one_load_which_outlives_the_first():
    models = Models()
    first, *others = [call(models, "a") for _ in range(4)]
    await asyncio.sleep(0)
    first.cancel()
    assert await asyncio.gather(*others) == [["a"]] * 3
    assert models.loads == ["a"]


async def test_a_failed_load_is_not_kept():
    models = Models()
    for _ in range(2):
        with pytest.raises(FileNotFoundError):
            await models.load("broken")
    assert models.loads == ["broken", "broken"]


async def test_a_model_stays_while_a_call_uses_it_and_newcomers_cannot_keep_it_for_ever():
    models, a_done, b_done = Models(), asyncio.Event(), asyncio.Event()
    holders = [call(models, "a", until=a_done), call(models, "b", until=b_done)]
    await turns()
    for_c, late = call(models, "c"), call(models, "a", until=b_done)
    await turns()
    assert models.loads == ["a", "b"]
    a_done.set()
    assert await for_c == ["c"]
    b_done.set()
    assert await asyncio.gather(*holders, late) == [["a"], ["b"], ["a"]]


async def test_a_call_that_gives_up_waiting_for_room_holds_up_no_one():
    models, done = Models(), asyncio.Event()
    holders = [call(models, model_id, until=done) for model_id in "ab"]
    await turns()
    for_c, for_a = call(models, "c"), call(models, "a")
    await turns()
    for_c.cancel()
    assert await for_a == ["a"]
    assert models.loads == ["a", "b"]
    done.set()
    await asyncio.gather(*holders)


@pytest.mark.parametrize("seed", range(10))
async def test_calls_that_need_several_models_never_deadlock(seed):
    chance, models = random.Random(seed), Models()
    wanted = [chance.choices("abcde", k=chance.randint(1, 4)) for _ in range(60)]
    calls = []
    for ids in wanted:
        calls.append(call(models, *ids))
        await turns(chance.randrange(3))
        if chance.random() < 0.2:
            chance.choice(calls).cancel()
    async with asyncio.timeout(30):
        await asyncio.wait(calls)
    assert all(task.cancelled() or task.result() == ids for task, ids in zip(calls, wanted, strict=True))


async def test_changes_are_reported(monkeypatch):
    reports = []
    monkeypatch.setattr(multiplexing, "_caches", weakref.WeakSet())
    monkeypatch.setattr(multiplexing, "on_models", reports.append)

    @multiplexed(max_models=1)
    def load(model_id):
        return model_id.upper()

    assert [await load("a"), await load(model_id="a"), await load("b")] == ["A", "A", "B"]
    assert reports == [("a",), ("b",)]


async def test_misuse_is_refused():
    with pytest.raises(ValueError, match="options\\(model_id="):
        await Models().load(None)
    with pytest.raises(ValueError, match="max_models"):
        multiplexed(max_models=0)
    with pytest.raises(TypeError, match="one parameter"):
        multiplexed(lambda model_id, device: None)
