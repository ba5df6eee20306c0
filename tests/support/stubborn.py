"""Calls that do not stop when they are cancelled. Each says that it has begun."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import aiokt as kt


class Stubborn:
    def __init__(self, version=1):
        self.version = version

    def pid(self):
        return os.getpid()

    def echo(self, value):
        return value

    def hang(self, gate="never"):
        print("begun")
        while not Path(f"/tmp/aiokt-gate-{gate}").exists():
            time.sleep(0.02)
        return self.version

    def hang_streaming(self):
        try:
            yield "begun"
        finally:  # also if the cancel comes first
            threading.Event().wait()

    def hold_the_gil(self):
        libc = ctypes.PyDLL(None)  # whose calls keep the GIL
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # one would end the sleep
        sys.setswitchinterval(600)
        libc.write(1, b"begun\n", 6)
        libc.sleep(600)


class Mixed(Stubborn):
    """Its gateway sends it more calls than it has threads."""

    async def idle(self):
        print("begun")
        await self._for_ever()

    async def _for_ever(self):
        await asyncio.Event().wait()


async def begun(job, ranks=1):
    async with contextlib.aclosing(job.logs()) as lines:
        for _ in range(ranks):
            await anext(lines)
    return job


async def abandon(service, calls=1):
    for _ in range(calls):
        async with service.hang_streaming() as stream:
            await anext(stream)


@contextlib.asynccontextmanager
async def gate(service):
    """Gives its name, and a function that opens it in every replica."""
    name = os.urandom(6).hex()
    try:
        yield name, lambda: service.compute.run_bash_async(f"touch /tmp/aiokt-gate-{name}")
    finally:
        await asyncio.to_thread(Path(f"/tmp/aiokt-gate-{name}").unlink, missing_ok=True)


async def when(name, condition):
    """For what `watch` does not follow."""
    async with kt.AsyncClient() as client:
        while not condition(status := await client.status(name)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return status
