import asyncio
import time

import pytest

from aiokt_pod.coalescing import Coalescer

pytestmark = pytest.mark.anyio


async def test_a_flood_from_a_thread_makes_few_runs_and_the_last_sees_its_end():
    latest, seen, finished = [0], [], asyncio.Event()

    def look():
        seen.append(latest[0])
        if seen[-1] == 200_000:
            finished.set()

    def flood():
        for latest[0] in range(1, 200_001):
            coalescer.request()

    coalescer, began = Coalescer(look, 0.05), time.monotonic()
    await asyncio.gather(asyncio.to_thread(flood), finished.wait())
    assert len(seen) <= 2 + (time.monotonic() - began) / 0.04
