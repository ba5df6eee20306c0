"""What the soak deploys."""

import asyncio
import os
from collections.abc import AsyncIterator


class Soaked:
    def __init__(self, edition: int = 0) -> None:
        self._edition = edition

    async def echo(self, value: object) -> object:
        return value

    def in_thread(self, value: object) -> object:
        return value

    async def fail(self, text: str) -> None:
        raise KeyError(text)

    async def say(self, text: str, lines: int) -> None:
        print("\n".join([text] * lines))

    async def count(self, stop: int) -> AsyncIterator[int]:
        for number in range(stop):
            yield number

    async def hang(self) -> None:
        await asyncio.Event().wait()

    async def edition(self) -> int:
        return self._edition

    async def pid(self) -> int:
        return os.getpid()
