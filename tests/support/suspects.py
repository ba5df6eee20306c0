"""Targets that stop in the debugger."""

import asyncio
import os
import time
from pathlib import Path

import aiokt as kt


class Suspects:
    def __init__(self):
        self.endings = []

    def plain(self, x):
        doubled = x * 2
        return doubled

    async def waiting(self, x):
        doubled = x * 2
        await asyncio.sleep(0)
        return doubled

    def counting(self, x):
        doubled = x * 2
        yield doubled

    async def trickling(self, x):
        doubled = x * 2
        yield doubled

    def stops(self, x):
        try:
            print("before the stop")
            breakpoint()
            return x
        except BaseException as error:
            self.endings.append(type(error).__name__)
            raise

    async def stops_the_loop(self, x):
        try:
            kt.deep_breakpoint()
            return x
        except BaseException as error:
            self.endings.append(type(error).__name__)
            raise

    async def next_ending(self):
        while not self.endings:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return self.endings.pop()

    def pid(self):
        return os.getpid()


def ranked():
    rank = kt.context().rank
    breakpoint()
    return rank


def meeting():
    """Each rank waits for the other, as in a collective. They share a pod, and so a directory."""
    rank = kt.context().rank
    breakpoint()
    _meet(rank)
    return rank


def _meet(rank):
    Path(f"arrived-{rank}").touch()
    while not Path(f"arrived-{1 - rank}").exists():
        time.sleep(0.01)
