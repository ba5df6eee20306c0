"""A target that tells the test what it does through files, which needs no gateway."""

import asyncio
import contextlib
import hashlib
import os
import time
from pathlib import Path

import aiokt as kt

ANSWER = "answered"
MIDDLE = b"the middle of a large value"
_MIDDLE_AT = 2_600_000  # past the first window, so the reader has taken some of it


def large(size):
    """Bytes that differ from place to place."""
    data = hashlib.shake_128().digest(size)
    return data if size < _MIDDLE_AT else data[:_MIDDLE_AT] + MIDDLE + data[_MIDDLE_AT:]


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Trail:
    """A folder with a file of events, and one more for each gate that has been opened."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def note(self, key, event):
        with open(self.folder / "events", "a") as events:
            events.write(f"{key} {event}\n")

    def events(self):
        with contextlib.suppress(FileNotFoundError):
            return [tuple(line.split()) for line in (self.folder / "events").read_text().split("\n")[:-1]]
        return []

    def count(self, key, event):
        return self.events().count((key, event))

    async def until(self, key, event, times=1):
        async with asyncio.timeout(60):
            while self.count(key, event) < times:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    def open(self, gate):
        (self.folder / f"{gate}.open").touch()

    def is_open(self, gate):
        return gate is None or (self.folder / f"{gate}.open").exists()

    async def until_open(self, gate):
        while not self.is_open(gate):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


class Informant:
    def __init__(self, folder, inner=None):
        self.trail, self.inner = Trail(folder), inner
        self.calls = 0

    @contextlib.contextmanager
    def _running(self, key):
        self.calls += 1
        self.trail.note(key, "started")
        print(f"{key} begins")
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            self.trail.note(key, "cancelled")
            raise
        print(f"{key} ends")
        self.trail.note(key, "ended")

    async def call(self, key, gate=None, data=b"", size=0):
        with self._running(key):
            await self.trail.until_open(gate)
            return [f"{ANSWER} {key}", digest(data), large(size)]

    def in_thread(self, key, gate=None):
        with self._running(key):
            while not self.trail.is_open(gate):
                time.sleep(0.02)
            return key

    async def stream(self, key, length, gate=None, pause_at=0):
        with self._running(key):
            for index in range(length):
                if index == pause_at:
                    await self.trail.until_open(gate)
                yield f"item {index}."

    async def relay(self, key, *arguments, first=None, **keywords):
        """Make the same call on the inner service, once the gate `first` is open."""
        with self._running(f"outer-{key}"):
            await self.trail.until_open(first)
            self.trail.note(f"outer-{key}", "calling")
            return await self.inner.call(key, *arguments, **keywords)

    async def relay_stream(self, key, *arguments, **keywords):
        with self._running(f"outer-{key}"):
            async for item in self.inner.stream(key, *arguments, **keywords):
                yield item

    def stop_in_debugger(self, number):
        breakpoint()
        return number

    async def state(self):
        return [os.getpid(), self.calls]


class DistantInformant(Informant):
    """For a pod whose files the test cannot see."""

    def __init__(self):
        super().__init__(".")

    async def until(self, key, event):
        await self.trail.until(key, event)
        return self.trail.count(key, event)


class TorchInformant(Informant):
    def __init__(self, folder):
        import torch.distributed

        super().__init__(folder)
        torch.distributed.init_process_group("gloo")

    def all_reduce(self, key, number):
        import torch

        with self._running(key):
            total = torch.tensor(number * (kt.context().rank + 1))
            torch.distributed.all_reduce(total)
            return total.item()
