"""Letting the tasks of a test run on, where none of them waits for time or I/O."""

import asyncio


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)
