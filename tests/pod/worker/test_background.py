"""No task of a worker fails unnoticed."""

import asyncio
import subprocess
import sys

import pytest

from aiokt_pod.worker.background import beside

ESSENTIAL = """
import asyncio
from aiokt_pod.worker.background import essential

async def loop():
    {body}

async def main():
    with essential("The loop", loop()):
        for _ in range(5):
            await asyncio.sleep(0)
    await asyncio.sleep(0)

asyncio.run(main())
"""

LIFESPAN = """
import asyncio
from aiokt_pod.worker.web.lifespan import lifespan

async def app(scope, receive, send):
    await receive()
    await send(dict(type="lifespan.startup.complete"))
    {body}

async def main():
    async with lifespan(app):
        serving.set()
        await asyncio.sleep(0)

serving = asyncio.Event()
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("program", "body", "code", "said"),
    [
        (ESSENTIAL, "await asyncio.Event().wait()", 0, ""),
        (ESSENTIAL, "1 / 0", 1, "ZeroDivisionError"),
        (ESSENTIAL, "raise asyncio.CancelledError", 1, "The loop stopped."),
        (LIFESPAN, "await serving.wait(); 1 / 0", 1, "lifespan failed while it was serving"),
        (LIFESPAN, "await serving.wait()", 0, ""),
        (LIFESPAN, "scope['path']", 0, "KeyError"),
        (LIFESPAN, "await receive(); raise asyncio.CancelledError", 0, "shutdown failed"),
    ],
    ids=["lives", "crashes", "cancelled", "lifespan-crashes", "returns", "falls-through", "shutdown-fails"],
)
def test_a_loop_that_dies_ends_the_worker(program, body, code, said):
    command = [sys.executable, "-c", program.format(body=body)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, bool(done.stderr)) == (code, bool(said)) and said in done.stderr


@pytest.mark.anyio
async def test_a_task_beside_a_request_fails_it_and_ends_with_it():
    async def fail():
        raise KeyError("upload")

    with pytest.raises(KeyError, match="upload"):
        async with beside(fail()):
            await asyncio.Event().wait()
    before = asyncio.all_tasks()
    async with beside(asyncio.Event().wait()):
        await asyncio.sleep(0)
    assert asyncio.all_tasks() <= before
