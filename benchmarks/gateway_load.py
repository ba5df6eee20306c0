"""Runs in the cluster, and calls services through a gateway of its caller's choice."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable

import aiokt as kt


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
        connections = [await asyncio.open_connection(host, 8080) for _ in range(in_flight)]
        request = (
            f"POST /{self._namespace}/{names[0]}/echo HTTP/1.1\r\nHost: {host}\r\n"
            f"X-Aiokt-Token: {self._token}\r\n"
            'Content-Length: 15\r\n\r\n{"args": [-77]}'
        ).encode()

        async def post(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(request)
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
            assert await reader.readexactly(3) == b"-77"

        try:
            return await _for(seconds, [lambda ends=ends: post(*ends) for ends in connections])
        finally:
            for _, writer in connections:
                writer.close()
