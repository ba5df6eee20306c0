"""Targets for the tests of priorities, rate limits and retries."""

import asyncio
import collections
import time
from pathlib import Path

import aiokt as kt


class Waiter:
    def __init__(self):
        self.order = []
        self.runs = collections.Counter()

    def hold(self, path):
        """Until the file exists, whatever happens to the call."""
        Path(f"{path}.started").touch()
        while not Path(path).exists():
            time.sleep(0.01)

    async def note(self, name):
        self.order.append(name)
        return self.order.index(name)

    async def hang(self, name):
        self.runs[name] += 1
        await asyncio.Event().wait()

    async def defer(self, name, times, after=0.0):
        self.runs[name] += 1
        if self.runs[name] <= times:
            raise kt.Retry(after=after)
        return self.runs[name]

    async def fail(self, name, times):
        self.runs[name] += 1
        if self.runs[name] <= times:
            raise KeyError(name)
        return self.runs[name]

    async def items(self, name, before, then_defer=False):
        yield await self.defer(name, before)
        if then_defer:
            raise kt.Retry(after=0)

    async def count(self, name):
        return self.runs[name]
