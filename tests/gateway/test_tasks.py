"""What a crash in the gateway's background work leads to."""

import asyncio
import os
import sys

import pytest

from aiokt.wire.errors import Error
from aiokt_gateway.tasks import CRASH_LIMIT, VitalLoopFailed
from support.gateway_tasks import owned_tasks

pytestmark = pytest.mark.anyio

# A real gateway, whose jobs' clock crashes on the ticks for which the first argument holds.
FAULTY_GATEWAY = """
import itertools, sys
from aiokt_gateway.__main__ import main
from aiokt_gateway.jobs import dispatcher
from aiokt_gateway.store.jobs import JobStore

ticks = itertools.count()

async def forget_old(store, now):
    if next(ticks) < float(sys.argv[1]):
        raise RuntimeError("a fault in the clock")
    print("ticked", flush=True)

dispatcher._TICK, JobStore.forget_old = 0.01, forget_old
main([])
"""


async def run_faulty_gateway(home, crashes):
    """Gives its first line, exit code and log. One that ticks is asked to stop."""
    gateway = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", FAULTY_GATEWAY, str(crashes)),
        env=os.environ | {"AIOKT_HOME": str(home)},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        async with asyncio.timeout(90):
            if line := await gateway.stdout.readline():
                gateway.terminate()
            _, log = await gateway.communicate()
    finally:
        if gateway.returncode is None:
            gateway.kill()
            await gateway.wait()
    return line, gateway.returncode, log.decode()


async def test_a_gateway_starts_a_crashed_loop_again(tmp_path):
    line, code, log = await run_faulty_gateway(tmp_path, CRASH_LIMIT - 1)
    assert (line, code) == (b"ticked\n", 0)
    assert log.count("the jobs' clock crashed") == CRASH_LIMIT - 1


async def test_a_gateway_exits_when_a_vital_loop_keeps_crashing(tmp_path):
    line, code, log = await run_faulty_gateway(tmp_path, "inf")
    assert (line, code) == (b"", 1)
    last = log.splitlines()[-1]
    assert last.startswith(f"aiokt gateway: the jobs' clock crashed {CRASH_LIMIT} times in a row")
    assert "a fault in the clock" in last


@pytest.mark.parametrize("vital", [False, True])
async def test_only_a_vital_loop_is_given_up_on(vital, monkeypatch):
    monkeypatch.setattr("aiokt_gateway.tasks._FIRST_PAUSE", 0.0001)
    runs = []

    async def loop():
        runs.append(None)
        if len(runs) <= 2 * CRASH_LIMIT:
            raise RuntimeError("a fault")

    async def supervise():
        async with owned_tasks() as tasks:
            await tasks.keep_running("the loop", loop, vital=vital).wait()

    if vital:
        with pytest.raises(VitalLoopFailed, match="a fault"):
            await supervise()
    else:
        await supervise()
    assert len(runs) == (CRASH_LIMIT if vital else 2 * CRASH_LIMIT + 1)


async def test_waiting_for_what_another_cancelled_is_a_crash_of_that_task_alone():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    async with owned_tasks() as tasks:
        release = asyncio.Event()
        bystander, victim = tasks.start("bystander", release.wait), tasks.start("victim", lambda: future)
        await victim.wait()
        await asyncio.sleep(0)
        release.set()
        await bystander.wait()
    assert isinstance(victim.error, Error) and bystander.completed


async def test_closing_an_owner_ends_its_tasks_and_no_others():
    ended, forever = [], asyncio.Event().wait
    async with owned_tasks() as tasks:
        owner, other = tasks.child(), tasks.start("other", forever)
        owner.start("running", forever, on_end=lambda: ended.append("running"))
        await asyncio.sleep(0)
        owner.start("not begun", forever, on_end=lambda: ended.append("not begun"))
        await owner.aclose()
        assert sorted(ended) == ["not begun", "running"]
        late = owner.start("late", forever)
        await late.wait()
        assert not late.completed and not other.ended.is_set()
    assert other.ended.is_set()
