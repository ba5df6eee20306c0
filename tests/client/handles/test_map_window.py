"""How far a map reads ahead, with calls that the test answers itself."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import pytest

from aiokt._client.map.mapping import Map, MapSettings

pytestmark = pytest.mark.anyio

MIB = 1024**2


@contextlib.asynccontextmanager
async def endless_map(size, **options):
    """Gives its results, and the answers of the calls that it has made."""
    answers, body = [], bytes(size)

    def send(row):
        answers.append(answer := asyncio.get_running_loop().create_future())
        return SimpleNamespace(
            answer=answer, body=body, is_plain=lambda: True, result=answer.result, cancel=answer.cancel
        )

    async def prepare():
        return send

    results = aiter(Map(prepare, (itertools.count(),), False, MapSettings.of(options), ""))
    async with contextlib.aclosing(results):
        yield results, answers


async def until_it_rests(answers):
    count = None
    while count != (count := len(answers)):
        for _ in range(20):
            await asyncio.sleep(0)
    return count


@pytest.mark.parametrize(
    ("size", "options", "ahead"),
    [
        (100, {}, 1000),
        (MIB, {}, 128),
        (50 * MIB, {}, 16),
        (50 * MIB, {"concurrency": 40}, 40),
        (MIB, {"concurrency": 3}, 3),
    ],
)
async def test_it_reads_so_many_bytes_ahead_and_goes_on_as_results_are_read(size, options, ahead):
    async with endless_map(size, **options) as (results, answers):
        first = asyncio.ensure_future(anext(results))
        assert await until_it_rests(answers) == ahead
        answers[0].set_result(b"")
        await first
        second = asyncio.ensure_future(anext(results))
        assert await until_it_rests(answers) == ahead + 1
        answers[1].set_result(b"")
        await second


@pytest.mark.parametrize(("options", "ahead"), [({}, 1000), ({"concurrency": 20}, 39)])
async def test_large_results_behind_a_slow_one_stop_it_unless_a_concurrency_is_given(options, ahead):
    async with endless_map(100, **options) as (results, answers):
        first = asyncio.ensure_future(anext(results))
        await until_it_rests(answers)
        for answer in answers[1:20]:
            answer.set_result(bytes(10 * MIB))
        assert await until_it_rests(answers) == ahead
        answers[0].set_result(b"")
        await first
