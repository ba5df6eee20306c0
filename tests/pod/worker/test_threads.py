import asyncio
import threading

import pytest

from aiokt_pod.worker.threads import Threads

pytestmark = pytest.mark.anyio


async def test_threads_start_only_when_needed():
    threads = Threads(8)
    assert len({await threads.run(threading.get_ident) for _ in range(20)}) == 1
    barrier = threading.Barrier(8)
    assert sorted(await asyncio.gather(*(threads.run(barrier.wait, 60) for _ in range(8)))) == [*range(8)]
    assert len(set(await asyncio.gather(*(threads.run(threading.get_ident) for _ in range(5000))))) <= 8


async def test_cancelling_withdraws_a_queued_job_and_waits_for_a_running_one():
    threads, began, release, ran = Threads(1), threading.Event(), threading.Event(), []
    running = asyncio.create_task(threads.run(lambda: (began.set(), release.wait())))
    queued = asyncio.create_task(threads.run(ran.append, "queued"))
    await asyncio.to_thread(began.wait)
    running.cancel()
    queued.cancel()
    await asyncio.wait([queued])
    assert not running.done()
    release.set()
    await threads.run(ran.append, "later")
    await asyncio.wait([running])
    assert running.cancelled()
    assert ran == ["later"]
