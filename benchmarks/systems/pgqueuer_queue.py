"""No-op jobs through PgQueuer: one bulk enqueue, then a worker until none is left. It keeps no results.

python -m benchmarks.systems.pgqueuer_queue DATABASE_URL COUNT
"""

import sys
import time

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager
from pgqueuer.types import QueueExecutionMode

_BATCH_SIZE = 100


async def seconds_for(url: str, count: int) -> float:
    queries = Queries(AsyncpgDriver(await asyncpg.connect(url)))
    await queries.install()
    manager, seen = QueueManager(queries), []

    @manager.entrypoint("echo")
    async def echo(job: Job) -> None:
        seen.append(int(job.payload))

    start = time.perf_counter()
    await queries.enqueue(["echo"] * count, [b"%d" % number for number in range(count)], [0] * count)
    await manager.run(batch_size=_BATCH_SIZE, mode=QueueExecutionMode.drain)
    taken = time.perf_counter() - start
    if sorted(seen) != list(range(count)):
        raise AssertionError("not every job ran once")
    return taken


if __name__ == "__main__":
    print(uvloop.run(seconds_for(sys.argv[1], int(sys.argv[2]))))
