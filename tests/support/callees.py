"""Targets for the tests of the client. They need only the standard library, so they run in any image."""

import asyncio
import collections
import dataclasses
import enum
import os
import threading

import aiokt as kt


@dataclasses.dataclass
class Point:
    x: int
    y: int


class Colour(enum.Enum):
    RED = 1


class TwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class OnlyKeywords(Exception):
    def __init__(self, *, limit):
        super().__init__(f"over {limit}")
        self.limit = limit


def add(a, b=0):
    return a + b


def count_to(n):
    yield from range(n)


def rank():
    return kt.context().rank


class Kit:
    """Counts what happens to its calls under keys, so that a test can wait for it."""

    def __init__(self, value=None):
        self.value = value
        self.seen = collections.Counter()
        self.lock = threading.Lock()

    def mark(self, key):
        with self.lock:
            self.seen[key] += 1
            return self.seen[key]

    async def times(self, key):
        return self.seen[key]

    async def until(self, key, times=1):
        while self.seen[key] < times:  # noqa: ASYNC110 - threads mark keys too
            await asyncio.sleep(0.005)

    async def echo(self, value=None):
        return value

    def sync_echo(self, value):
        return value

    def held(self):
        return self.value

    def pid(self):
        return os.getpid()

    def where(self):
        return kt.context().replica

    def request_id(self):
        return kt.context().request_id

    def teardown(self):
        return "the remote method"

    def takes_reserved(self, workers=None, serialization=None):
        return workers, serialization

    def takes_any(self, **keywords):
        return keywords

    def say(self, text):
        print(text)

    def flood(self, key, ending):
        """Prints until `key` is released."""
        while not self.seen[f"{key} released"]:
            print(("y" * 1024 + ending) * 1024, end="")
            self.mark(f"{key} MiB")

    async def size(self, value):
        return len(value)

    def unsendable(self):
        return {"lock": threading.Lock()}

    def crash(self):
        os._exit(3)

    async def hold(self, key):
        """Runs until `key` is released."""
        self.mark(f"{key} started")
        try:
            await self.until(f"{key} released")
        except asyncio.CancelledError:
            self.mark(f"{key} cancelled")
            raise
        return key

    async def hang(self):
        await asyncio.Event().wait()

    async def tasks(self):
        return len(asyncio.all_tasks())

    async def fail(self, what="value"):
        raise {
            "value": ValueError("bad value"),
            "two": TwoArguments(7, "no"),
            "keywords": OnlyKeywords(limit=3),
            "exit": SystemExit(2),
            "cancelled": asyncio.CancelledError(),
            "timeout": TimeoutError("its own"),
            "local": type("Local", (Exception,), {"__module__": "nowhere"})("unknown here"),
        }[what]

    async def flaky(self, key, failures, transient=True):
        if (attempt := self.mark(key)) <= failures:
            raise kt.Overloaded("not now") if transient else KeyError(key)
        return attempt

    async def invert(self, x):
        return 1 / x

    async def count(self, n, fail=False):
        for i in range(n):
            yield i
        if fail:
            raise ValueError("after the last")

    def sync_count(self, n):
        yield from range(n)

    async def endless(self, key, size=0):
        try:
            while True:
                yield self.mark(f"{key} yielded"), bytes(size)
        finally:
            self.mark(f"{key} closed")

    async def silent(self, key):
        await self.hold(key)
        yield key

    async def flaky_stream(self, key, failures, after):
        for i in range(after):
            yield i
        yield await self.flaky(key, failures)

    def ranked(self, n):
        for i in range(n):
            yield kt.context().rank * 10 + i

    def rank(self):
        return kt.context().rank

    async def through(self, handle, *args):
        return await handle(*args)

    def sync_through(self, handle, *args):
        return handle(*args)
