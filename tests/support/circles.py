"""Services that call themselves and one another, by every route."""

import asyncio
import collections
import concurrent.futures
import os
import threading
import time

import aiokt as kt


def handle(name, *, awaitable):
    remote = kt.cls(name=name)
    remote.async_ = awaitable
    return remote


class Link:
    def __init__(self):
        self.runs = collections.Counter()
        self.barriers, self.gates = {}, collections.defaultdict(asyncio.Event)

    def leaf(self, key="leaf"):
        self.runs[key] += 1
        return "leaf"

    async def times(self, key):
        return self.runs[key]

    def sync_self(self, together):
        self.barriers.setdefault(together, threading.Barrier(together)).wait()
        return handle(kt.context().service, awaitable=False).leaf("sync")

    def say(self, through_self):
        if through_self:
            return handle(kt.context().service, awaitable=False).say.options(stream_logs=True)(False)
        os.write(1, b"of no call\n")
        return time.sleep(0.3)  # in which an echo would come round many times

    def sync_broadcast(self):
        return handle(kt.context().service, awaitable=False).leaf.broadcast("broadcast")

    async def hold(self, gate):
        await self.gates[gate].wait()

    async def open(self, gate):
        self.gates[gate].set()

    async def items(self, count):
        for item in range(count):
            yield item

    async def follow(self, route, how="call", meet=None):
        """`meet` is a service, a name and a count: it waits there until so many have come."""
        if meet:
            await handle(meet[0], awaitable=True).meet(*meet[1:])
        onward = handle(route[0], awaitable=True)
        if route[1:]:
            return await onward.follow(route[1:], how)
        return await getattr(self, f"_by_{how}")(onward)

    async def meet(self, name, count):
        await self.barriers.setdefault(name, asyncio.Barrier(count)).wait()

    async def _by_call(self, onward):
        return await onward.leaf()

    async def _by_gate(self, onward):
        await onward.hold("gate")

    async def _by_affinity(self, onward):
        return await onward.leaf.options(affinity="key")()

    async def _by_map(self, onward):
        return set(await onward.leaf.map(["leaf"] * 50)).pop()

    async def _by_stream(self, onward):
        return [item async for item in onward.items(3)]

    async def _by_job(self, onward):
        return await (await onward.leaf.spawn()).result()

    async def _by_background(self, onward):
        """Its own service is full, but it is not waiting for that."""
        self.task = asyncio.create_task(onward.leaf())
        await asyncio.sleep(3)

    async def background_result(self):
        return await self.task


class Unseen:
    """Each method waits for its own service, by a route that proves nothing."""

    def _me(self):
        return handle(kt.context().service, awaitable=False)

    def leaf(self):
        return "leaf"

    def thread(self):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(self._me().leaf).result()

    async def blocking(self):
        return self._me().leaf()

    def poll(self):
        job = self._me().leaf.spawn()
        while job.status() == "queued":
            time.sleep(0.5)
