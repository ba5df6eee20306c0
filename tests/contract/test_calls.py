"""Single calls: modes, options, cancellation and retries."""

import asyncio
import contextlib
import gc
import io
import sys
import threading

import pytest

import aiokt as kt
from aiokt._client.connection.attempt import Attempt
from support.callers import in_mode, session_of, small

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def kit(backend, callees):
    return in_mode(kt.cls(callees.Kit, name="calls").to(small()), awaitable=True)


@pytest.fixture(scope="module")
def pair(backend, callees):
    return in_mode(kt.cls(callees.Kit, name="pair").to(small(replicas=2)), awaitable=True)


async def test_a_call_is_a_real_coroutine(kit):
    call = kit.echo(1)
    assert asyncio.iscoroutine(call)
    assert await asyncio.create_task(call) == 1
    assert await asyncio.gather(*map(kit.sync_echo, range(50))) == list(range(50))


async def test_blocking_calls_work_in_a_running_loop_and_in_threads(kit):
    blocking = in_mode(kit, awaitable=False)
    assert blocking.echo(1) == kit.echo(1, async_=False) == await blocking.echo(1, async_=True) == 1
    assert await asyncio.gather(*(asyncio.to_thread(blocking.echo, i) for i in range(8))) == list(range(8))


def test_one_handle_serves_many_loops(kit):
    results = []
    threads = [
        threading.Thread(target=lambda i=i: results.append(asyncio.run(kit.echo(i)))) for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == [0, 1, 2, 3]


async def test_reserved_keywords_go_to_a_target_that_declares_them(kit):
    assert await kit.takes_reserved(workers=3, serialization="mine") == (3, "mine")
    assert await kit.takes_any(stream_logs=False, serialization="json", timeout=(1,)) == {"timeout": [1]}
    with pytest.raises(ValueError, match="distributed"):
        await kit.echo(1, workers=[0])


async def test_method_reaches_a_name_that_the_handle_uses(kit):
    assert await kit.method("teardown")() == "the remote method"
    with pytest.raises(kt.MethodNotFound):
        await kit.absent()


async def test_request_ids_are_distinct_unless_given(kit):
    assert await kit.request_id() != await kit.request_id()
    assert await kit.options(request_id="mine").request_id() == "mine"


async def test_cancelling_reaches_the_target(kit):
    task = asyncio.create_task(kit.hold("cancel"))
    await kit.until("cancel started")
    task.cancel()
    await kit.until("cancel cancelled")
    assert task.cancelled()


async def test_a_timeout_reaches_the_target(kit):
    with pytest.raises(kt.CallTimeout):
        await kit.hold.options(timeout=0.3)("timeout")
    await kit.until("timeout cancelled", await kit.times("timeout started"))
    with pytest.raises(kt.CallTimeout):
        await kit.mark.options(timeout=0)("too late")
    assert await kit.times("too late") == 0


async def test_abandoned_calls_leave_the_queue_and_never_run(backend, callees, kit):
    async with kt.cls(callees.Kit).ephemeral(small().serving(concurrency=1)) as narrow:
        blocker = asyncio.create_task(narrow.through(kit.hold, "narrow"))
        await kit.until("narrow started")
        impatient = narrow.mark.options(timeout=0.2)
        outcomes = await asyncio.gather(*(impatient("ran") for _ in range(1500)), return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {kt.CallTimeout}
        await kit.mark("narrow released")
        await blocker
        assert await narrow.times("ran") == 0


async def test_retries_follow_transient_errors_and_those_named(kit):
    with pytest.raises(kt.Overloaded):
        await kit.flaky("none", 1)
    assert await kit.flaky.options(retries=2)("two", 2) == 3
    with pytest.raises(kt.Overloaded):
        await kit.flaky.options(retries=1)("too few", 2)
    with pytest.raises(KeyError):
        await kit.flaky.options(retries=2)("unnamed", 1, transient=False)
    assert await kit.flaky.options(retries=2, retry_on=LookupError)("named", 1, transient=False) == 2


async def test_the_timeout_covers_the_retries(kit):
    with pytest.raises(kt.CallTimeout):
        await kit.flaky.options(retries=10**6, timeout=0.4)("for ever", 10**6)


async def test_a_crash_fails_its_call_and_the_next_works(pair):
    with pytest.raises(kt.WorkerCrashed):
        await pair.crash()
    assert await pair.echo(1) == 1


async def test_broadcast_and_affinity(backend, callees):
    async with kt.cls(callees.Kit).ephemeral(small(replicas=2)) as two:
        answers = await two.where.broadcast()
        assert len(answers) == 2 and all(replica == answer for replica, answer in answers.items())
        assert in_mode(two, awaitable=False).where.broadcast() == answers
        sticky = two.options(affinity=7).where
        assert len({await sticky() for _ in range(10)}) == 1
        with pytest.raises(ValueError, match="bad value"):
            await two.fail.broadcast()


async def test_a_distributed_call_gives_ranks_in_order(backend, callees):
    async with kt.cls(callees.Kit).ephemeral(small().distribute("spmd", workers=2, num_proc=2)) as gang:
        assert await gang.rank() == [0, 1, 2, 3]
        assert await gang.rank(workers=[1]) == [2, 3]
        items = [item async for item in gang.ranked(2)]
        assert sorted(items) == [(rank, rank * 10 + i) for rank in range(4) for i in range(2)]


@pytest.mark.parametrize("awaitable", [True, False])
async def test_a_nested_call_ends_with_the_call_that_made_it(kit, pair, awaitable):
    outer, key = pair.through if awaitable else pair.sync_through, f"nested {awaitable}"
    inner = in_mode(kit, awaitable=awaitable)
    assert await outer(inner.echo, 5) == 5
    task = asyncio.create_task(outer(inner.hold, key))
    await kit.until(f"{key} started")
    task.cancel()
    await kit.until(f"{key} cancelled")


async def test_output_arrives_before_the_result(kit, capsys):
    await kit.say("one\ntwo")
    replica = await kit.where()
    assert capsys.readouterr().out == f"({replica}) one\n({replica}) two\n"
    await kit.say("quiet", stream_logs=False)
    assert capsys.readouterr().out == ""


async def test_output_survives_a_narrow_or_closed_stdout(kit, monkeypatch):
    monkeypatch.setattr(sys, "stdout", narrow := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    await kit.say("naïve")
    assert narrow.buffer.getvalue().endswith(b") na\\xefve\n")
    narrow.close()
    assert await kit.say("unread") is None


async def test_mixed_calls_leave_every_table_empty_and_no_task(kit):
    async def one(i):
        if i % 10 == 0:
            assert [item async for item in kit.count(2)] == [0, 1]
        elif i % 10 == 1:
            with pytest.raises(ValueError, match="bad value"):
                await kit.fail()
        elif i % 10 in (2, 3):
            task = asyncio.create_task(kit.hang())
            await asyncio.sleep(0)
            if i % 10 == 3:
                await kit.echo()  # so that the call is running when it is cancelled
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        else:
            assert await kit.echo(i) == i

    async def many(start):
        for i in range(start, 50_000, 2003):
            await one(i)

    session = await session_of(kit)
    workers_tasks = await kit.tasks()
    tasks = asyncio.all_tasks()
    await asyncio.gather(*map(many, range(2003)))
    async with kt.AsyncClient() as client:
        while session.caller.calls or (await client.status("calls")).replicas[0].in_flight:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert (await client.status("calls")).queued == 0
    await kit.tasks()  # behind the last cancellation
    assert await kit.tasks() == workers_tasks
    gate = session.limiters["calls", 0]
    assert (gate.open, len(gate.waiting), gate._inline_bytes, gate.reported) == (0, 0, 0, 0)
    assert asyncio.all_tasks() <= tasks
    gc.collect()
    assert (
        sum(type(held) is Attempt and getattr(held, "limiter", None) is gate for held in gc.get_objects())
        < 10
    )


async def test_calls_beyond_the_limit_wait_in_the_client_in_order(kit):
    gate = (await session_of(kit)).limiters["calls", 0]
    holders = [asyncio.create_task(kit.hold("full")) for _ in range(gate._allowance.limit)]
    marks = [asyncio.create_task(kit.flaky("in order", 0)) for _ in range(100)]
    await asyncio.sleep(0)
    assert (gate.open, len(gate.waiting)) == (len(holders), 100)
    marks.pop(50).cancel()
    for holder in holders:
        holder.cancel()
    assert await asyncio.gather(*marks) == list(range(1, 100))
