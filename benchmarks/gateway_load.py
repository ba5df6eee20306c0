"""Runs in the cluster, and calls services through a gateway of its caller's choice."""

import asyncio
import collections
import contextlib
import itertools
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import aiokt as kt

_LENGTH = re.compile(rb"content-length: (\d+)")


async def echo(value: int) -> int:
    return value


async def _for(seconds: float, callers: list[Callable[[], Awaitable[object]]]) -> int:
    end = time.monotonic() + seconds

    async def repeat(call: Callable[[], Awaitable[object]]) -> int:
        count = 0
        while time.monotonic() < end:
            await call()
            count += 1
        return count

    return sum(await asyncio.gather(*map(repeat, callers)))


class Driver:
    def __init__(self) -> None:
        self._clients: dict[str, kt.AsyncClient] = {}
        self._token, self._namespace = os.environ["AIOKT_TOKEN"], os.environ["AIOKT_NAMESPACE"]

    async def call(self, host: str, names: list[str], in_flight: int, seconds: float) -> int:
        client = self._clients.setdefault(host, kt.AsyncClient(f"http://{host}:8080", self._token))
        remotes = [await kt.Fn.from_name_async(name, client=client) for name in names]
        return await _for(seconds, [lambda remote=remote: remote(1) for remote in remotes] * in_flight)

    async def post(self, host: str, names: list[str], in_flight: int, seconds: float) -> int:
        statuses = await self.flood([host], names[:1], self._token, in_flight, seconds)
        assert statuses.keys() == {200}, statuses
        return statuses[200]

    async def flood(
        self, hosts: list[str], names: list[str], token: str, connections: int, seconds: float
    ) -> dict[int, int]:
        """Counts the replies by status. Each connection asks again at once, whatever Retry-After says."""
        statuses = collections.Counter[int]()

        async def count(post: Callable[[], Awaitable[int]]) -> None:
            statuses.update([await post()])

        ways = itertools.islice(itertools.cycle(itertools.product(hosts, names)), connections)
        async with contextlib.AsyncExitStack() as stack:
            posts = [await stack.enter_async_context(self._poster(*way, token)) for way in ways]
            await _for(seconds, [lambda post=post: count(post) for post in posts])
        return dict(statuses)

    async def pace(self, hosts: list[str], name: str, token: str, rate: float, seconds: float) -> list[float]:
        """The seconds that each call took, from when it was due."""
        latencies = []
        async with contextlib.AsyncExitStack() as stack:
            posts = [await stack.enter_async_context(self._poster(host, name, token)) for host in hosts]
            began = time.perf_counter()
            for number in range(int(rate * seconds)):
                due = began + number / rate
                await asyncio.sleep(due - time.perf_counter())
                assert await posts[number % len(posts)]() == 200
                latencies.append(time.perf_counter() - due)
        return latencies

    @contextlib.asynccontextmanager
    async def _poster(self, host: str, name: str, token: str) -> AsyncIterator[Callable[[], Awaitable[int]]]:
        reader, writer = await asyncio.open_connection(host, 8080)
        request = (
            f"POST /{self._namespace}/{name}/echo HTTP/1.1\r\nHost: {host}\r\nX-Aiokt-Token: {token}\r\n"
            'Content-Length: 15\r\n\r\n{"args": [-77]}'
        ).encode()

        async def post() -> int:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            status, body = int(head[9:12]), await reader.readexactly(int(_LENGTH.findall(head)[0]))
            assert status != 200 or body == b"-77"
            return status

        with contextlib.closing(writer):
            yield post
