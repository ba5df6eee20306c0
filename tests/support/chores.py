"""Work for the tests of jobs. It keeps count in memory, and waits at gates that a call opens."""

import asyncio
import collections
import os
import time
from pathlib import Path

import aiokt as kt


class Stale(KeyError):
    pass


class Chores:
    def __init__(self):
        self.runs = collections.Counter()
        self.limiters = collections.defaultdict(asyncio.Event)

    async def echo(self, value):
        return value

    async def grow(self, size):
        return bytes(size)

    async def wait(self, gate):
        self.runs[gate] += 1
        print(f"waiting at {gate}")
        try:
            await self.limiters[gate].wait()
        except asyncio.CancelledError:
            self.limiters[f"{gate} cancelled"].set()
            raise
        print(f"through {gate}")
        return self.runs[gate]

    async def open(self, gate):
        self.limiters[gate].set()

    async def count(self, name):
        return self.runs[name]

    async def fail(self, name, times):
        self.runs[name] += 1
        if self.runs[name] <= times:
            raise Stale(name)
        return self.runs[name]

    async def postpone(self, name, times):
        self.runs[name] += 1
        if self.runs[name] <= times:
            raise kt.Retry(after=0.01)
        return await self.fail(f"{name} at last", 1)

    def crash(self):
        os._exit(3)

    def lines(self):
        yield "one"

    def lines_by_surprise(self):
        return self.lines()


def gated(folder, name, failing_rank=None):
    """Notes each run in a file, and waits until the file `name` exists."""
    rank = os.environ.get("RANK", "0")
    with Path(folder, "runs").open("a") as runs:
        runs.write(f"{name}\n")
    print("started", os.environ["POD_NAME"])
    while not Path(folder, name).exists():
        time.sleep(0.02)
    if failing_rank is not None:
        if int(rank) == failing_rank:
            raise ArithmeticError(rank)
        time.sleep(600)
    print("finished")
    return int(rank)


async def noted(folder, number):
    with Path(folder, "runs").open("a") as runs:  # noqa: ASYNC230
        runs.write(f"{number}\n")
    await asyncio.sleep(0.01)
    return number


def rank():
    print("here")
    return int(os.environ["RANK"])
