"""What a system offers to be measured. Each is set up as its own documentation advises for speed."""

import asyncio
import importlib
import socket
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.loads import Call


class Endpoint(NamedTuple):
    """Answers a POST of `{"args": [x]}` with x."""

    url: str
    headers: dict[str, str]


class System:
    """A system needs only the methods of the rows that name it."""

    version = ""

    def __init__(self, project: Path) -> None:
        self.project = project

    @property
    def target(self) -> Any:
        return importlib.import_module("bench_target")

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    def daemons(self) -> list[int]:
        """Its processes that do not descend from the driver, the gateway first."""
        return []

    async def echo(self, function: str) -> Call:
        """Deploy the target's function of that name."""
        raise NotImplementedError

    async def counter(self) -> Callable[[int], AsyncIterable[int]]:
        """Deploy the target's `count`, which streams."""
        raise NotImplementedError

    async def services(self, count: int) -> list[Call]:
        """That many echo services."""
        raise NotImplementedError

    async def cold_start(self, number: int) -> float:
        """The seconds until something that needs a new pod is of use."""
        raise NotImplementedError

    def for_arrays(self, echo: Call) -> Call:
        return echo

    async def map(self, echo: Call, items: list[int]) -> list[Any]:
        return await asyncio.gather(*(echo(item) for item in items))

    async def redeploy(self) -> int:
        """Deploy the project as it is on disk, and call `edition`."""
        raise NotImplementedError

    async def ranks(self, count: int) -> Callable[[int], Awaitable[list[int]]]:
        raise NotImplementedError

    async def sharing(self) -> Callable[[Any, int], AbstractAsyncContextManager[list[float]]]:
        """Sends an array once, and gives that many calls of `sample` on two replicas. Leaving frees it."""
        raise NotImplementedError

    async def endpoint(self) -> Endpoint:
        raise NotImplementedError


def listener() -> tuple[socket.socket, int]:
    listening = socket.create_server(("127.0.0.1", 0), backlog=1024)
    return listening, listening.getsockname()[1]


def free_port() -> int:
    listening, port = listener()
    listening.close()
    return port


async def until_listening(port: int) -> None:
    async with asyncio.timeout(60):
        while True:
            try:
                _, writer = await asyncio.open_connection("127.0.0.1", port)
            except ConnectionError:
                await asyncio.sleep(0.02)
            else:
                return writer.close()
