"""A target for calls over plain HTTP."""

import asyncio

import aiokt as kt


class Calculator:
    def __init__(self):
        self.started, self.cancelled = asyncio.Event(), asyncio.Event()

    def add(self, a, b=0):
        return a + b

    def request_id(self):
        return kt.context().request_id

    def fail(self):
        raise KeyError("nothing there")

    def count(self, stop, fail=False):
        yield from range(stop)
        if fail:
            raise ValueError("enough")

    async def hang(self):
        self.started.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()

    async def until(self, event):
        await getattr(self, event).wait()
