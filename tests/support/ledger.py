"""A target that keeps a record of every call it runs, and steady load to put on it."""

import asyncio
import contextlib
import itertools
import os

import aiokt as kt


class Ledger:
    """A replica's memory goes with it, so each run is reported to a Book, which stays."""

    def __init__(self, version, book=None, broken=False):
        if broken:
            raise RuntimeError(f"version {version} is broken")
        self.version, self.book = version, book
        self.count = 0

    async def run(self, number):
        await self.book.write(number)
        return self.version

    async def who(self):
        self.count += 1
        return kt.context().replica, os.getpid(), self.version, self.count

    async def hold(self, gate):
        await self.book.wait(gate)
        return self.version


class ShortLived(Ledger):
    async def __aenter__(self):
        self._crash = asyncio.ensure_future(self.book.wait("crash"))
        self._crash.add_done_callback(lambda _: os._exit(3))

    async def __aexit__(self, *_):
        pass


class Gated(Ledger):
    async def __aenter__(self):
        await self.book.wait("start")

    async def __aexit__(self, *_):
        pass


class Recursive(Ledger):
    async def call_self(self, me):
        return await me.who()


class Book:
    def __init__(self):
        self.entries, self.limiters, self.waiting = [], {}, {}
        self.changed = asyncio.Condition()

    async def write(self, number):
        self.entries.append(number)

    async def take(self):
        entries, self.entries = self.entries, []
        return entries

    async def wait(self, gate):
        async with self.changed:
            self.waiting[gate] = self.waiting.get(gate, 0) + 1
            self.changed.notify_all()
        await self.limiters.setdefault(gate, asyncio.Event()).wait()

    async def until_waiting(self, gate, count=1):
        async with self.changed:
            await self.changed.wait_for(lambda: self.waiting.get(gate, 0) >= count)
            return self.waiting[gate]

    async def open(self, gate):
        self.limiters.setdefault(gate, asyncio.Event()).set()


@contextlib.asynccontextmanager
async def steady_load(ledger, book):
    """Calls without pause. On leaving, checks that none failed and that each ran exactly once."""
    numbers, answered, stopping = itertools.count(), [], False

    async def call_on():
        while not stopping:
            number = next(numbers)
            await ledger.run(number)
            answered.append(number)
            await asyncio.sleep(0.01)  # the pace of the load; it waits for nothing

    await book.take()
    async with asyncio.TaskGroup() as tasks:
        for _ in range(4):
            tasks.create_task(call_on())
        yield
        stopping = True
    assert answered
    assert sorted(await book.take()) == sorted(answered)


async def status_when(name, condition, client=None):
    async with contextlib.AsyncExitStack() as stack:
        client = client or await stack.enter_async_context(kt.AsyncClient())
        statuses = await stack.enter_async_context(contextlib.aclosing(client.watch(name)))
        async for status in statuses:
            if condition(status):
                return status
    raise AssertionError(f"{name} is gone")


def ready(status):
    return [replica for replica in status.replicas if replica.state == "ready"]
