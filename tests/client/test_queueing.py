"""Priorities, rate limits and run_timeout, through a real gateway."""

import asyncio
import importlib
import shutil
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

import aiokt as kt
from aiokt._client.connection.local import gateway_status
from support import waiters
from support.callers import in_mode, small

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A copy outside the checkout, so that a deploy sends one file."""
    directory = tmp_path_factory.mktemp("waiters")
    shutil.copy(waiters.__file__, directory)
    sys.path.append(str(directory))
    with kt.testing.gateway():
        yield importlib.import_module("waiters").Waiter
    sys.path.remove(str(directory))
    del sys.modules["waiters"]


@pytest.fixture(scope="module")
def single(target):
    compute = small().serving(concurrency=1, auth=False)
    return in_mode(kt.cls(target, name="single").to(compute), awaitable=True)


async def until(condition):
    while not await condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def status(handle):
    return await handle._service.client.status(handle.service_name)


async def held(handle, path):
    """A call that takes the only slot until `path` exists."""
    call = asyncio.create_task(handle.hold(str(path)))
    await until(lambda: asyncio.to_thread(Path(f"{path}.started").exists))
    return call


async def post(handle, method, *args, priority):
    async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
        url, headers = handle.endpoint(method), {"X-Aiokt-Priority": priority}
        return await http.post(url, json={"args": args}, headers=headers)


async def test_a_call_overtakes_all_that_its_own_client_has_of_a_lower_priority(single, tmp_path):
    holder, low = await held(single, tmp_path / "gate"), single.options(priority=-1)
    batch = await low.note.spawn_map(range(3000, 3050))
    work = [low.note(number) for number in range(1100)]  # more than the client's credit
    work += [low.note.map(range(2000, 2050)), single.note.map("ab"), single.options(priority=5).note("c")]
    work += [post(single, "note", "d", priority="7")]
    tasks = [asyncio.ensure_future(each) for each in work]

    async def are_all_queued():
        return (await status(single)).queued == 1204

    await until(are_all_queued)
    (tmp_path / "gate").touch()
    *_, mapped, called, posted = await asyncio.gather(holder, *tasks)
    await batch.wait()
    assert (posted.json(), called, mapped) == (0, 1, [2, 3])


async def test_over_http_retry_is_a_503_that_says_when_and_a_bad_priority_is_a_400(single):
    deferred = await post(single, "defer", "http", 1, 2.5, priority="-100")
    assert (deferred.status_code, deferred.headers["retry-after"]) == (503, "3")
    refused = await post(single, "count", "http", priority="high")
    assert refused.status_code == 400 and "X-Aiokt-Priority must be" in refused.json()["message"]


async def test_run_timeout_counts_from_the_start_even_if_the_thread_runs_on(single, tmp_path):
    holder = await held(single, tmp_path / "first")
    limited = asyncio.create_task(single.options(run_timeout=0.05).hold(str(tmp_path / "second")))
    assert not (await asyncio.wait([limited], timeout=0.3))[0]
    (tmp_path / "first").touch()
    await holder
    with pytest.raises(kt.CallTimeout, match=r"run_timeout of 0\.05 s"):
        await limited
    (tmp_path / "second").touch()


async def test_one_limit_holds_calls_retries_jobs_batches_and_http_and_outlasts_the_gateway(target):
    limited = await kt.cls(target, name="limited").to_async(small().serving(rate_limit="40/s", auth=False))
    start, job = time.monotonic(), await limited.note.spawn("job")
    batch = await limited.note.spawn_map(range(10))
    work = [limited.defer("retried", 9), limited.note.map(range(10)), job.result(), batch.wait()]
    await asyncio.gather(*work, post(limited, "note", "http", priority="0"))
    assert time.monotonic() - start > 31 / 40

    limited = await kt.cls(target, name="limited").to_async(small().serving(rate_limit="1/h", auth=False))
    psutil.Process(gateway_status(kt.config.home)["pid"]).kill()
    waiting = asyncio.ensure_future(limited.note.map(["late"]))

    async def is_explained():
        assert not waiting.done()
        return (await status(limited)).cause == "calls wait for rate_limit=1/h"

    await until(is_explained)
    limited = await kt.cls(target, name="limited").to_async(small().serving(auth=False))
    assert await waiting == [0]
