"""Work for the tests of batches. It notes each start in a file, and waits for files."""

import asyncio
import os
import time
from pathlib import Path

import aiokt as kt


def starts(folder):
    path = Path(folder, "starts")
    return sorted(map(int, path.read_text().split())) if path.exists() else []


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def _start(folder, number):
    """Gives how often it has started."""
    with Path(folder, "starts").open("a") as file:
        file.write(f"{number}\n")
    return starts(folder).count(number)


class Items:
    async def echo(self, value):
        return value

    async def grow(self, size):
        return bytes([size % 251]) * size

    async def gated(self, folder, number):
        """It ends once the number in the file `open` is above its own."""
        with Path(folder, "starts").open("a") as file:  # noqa: ASYNC230
            file.write(f"{number}\n")
        gate = Path(folder, "open")
        await until(lambda: gate.exists() and number < int(gate.read_text() or 0))
        return number

    async def gated_large(self, folder, number):
        return bytes([await self.gated(folder, number)]) * 5_000_000

    async def troubled(self, folder, number, trouble, times):
        if _start(folder, number) > times:
            return number
        raise {"error": KeyError(number), "later": kt.Retry(after=0.05)}[trouble]

    def stuck(self, gate):
        while not Path(gate).exists():
            time.sleep(0.01)

    async def poisoned(self, folder, number, count):
        """Item 0 kills its worker, the first time with all the others in it."""
        is_first = _start(folder, number) == 1
        if number == 0:
            await until(lambda: len(starts(folder)) >= count)
            os._exit(1)
        if is_first:
            await asyncio.Event().wait()
        return number

    async def lines_by_surprise(self, _):
        return (line for line in "ab")
