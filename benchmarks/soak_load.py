"""The soak's load: every kind of work, each at its own pace, with every answer checked."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from benchmarks.loads import expect
from benchmarks.soak_target import Soaked

_TIMEOUT = 120


class Load:
    """A redeploy replaces workers, which would hide their leaks, so only a second service has any."""

    def __init__(self, steady: Any, http: httpx.AsyncClient) -> None:
        self.done: collections.Counter[str] = collections.Counter()
        self._steady = steady
        self._http = http
        # Each gives how many it did. Beside it is the pause before its next turn.
        self.paces = {
            self.calls: 0.1,
            self.errors: 0.1,
            self.cancels: 0.2,
            self.streams: 0.25,
            self.mapped_items: 1.0,
            self.large_values: 1.0,
            self.jobs: 0.25,
            self.log_lines: 0.25,
            self.http_calls: 0.1,
            self.clients: 0.5,
            self.deploys: 5.0,
        }

    async def workers(self) -> dict[str, int]:
        pids = (await self._steady.pid.broadcast()).values()
        return {f"worker {number}": pid for number, pid in enumerate(pids, 1)}

    async def repeat(self, work: Callable[[int], Awaitable[int]], pause: float) -> None:
        for turn in itertools.count():
            async with asyncio.timeout(_TIMEOUT):
                count = await work(turn)
            self.done[work.__name__.replace("_", " ")] += count
            await asyncio.sleep(pause)

    async def calls(self, turn: int) -> int:
        methods = [self._steady.echo] * 40 + [self._steady.in_thread] * 9
        methods.append(self._steady.echo.options(affinity=str(turn), timeout=60, retries=1))
        expect(await asyncio.gather(*(method(turn) for method in methods)), [turn] * len(methods))
        return len(methods)

    async def errors(self, turn: int) -> int:
        [error] = await asyncio.gather(self._steady.fail(str(turn)), return_exceptions=True)
        expect(type(error), KeyError)
        return 1

    async def cancels(self, turn: int) -> int:
        left = asyncio.create_task(self._steady.hang())
        with contextlib.suppress(kt.CallTimeout):
            await self._steady.hang.options(timeout=0.02)()
        left.cancel()
        await asyncio.wait([left])
        return 2

    async def streams(self, turn: int) -> int:
        expect([number async for number in self._steady.count(50)], list(range(50)))
        async with self._steady.count(10**9) as unfinished:
            expect(await anext(unfinished), 0)
        return 2

    async def mapped_items(self, turn: int) -> int:
        expect(await self._steady.echo.map(range(500)), list(range(500)))
        return 500

    async def large_values(self, turn: int) -> int:
        data = bytes([turn % 256]) * (500_000, 5_000_000)[turn % 2]  # in chunks, and in shared memory
        expect(await self._steady.echo(data) == data, True)
        return 1

    async def jobs(self, turn: int) -> int:
        expect(await (await self._steady.echo.spawn(turn)).result(), turn)
        await (await self._steady.hang.spawn()).cancel()
        return 2

    async def log_lines(self, turn: int) -> int:
        await self._steady.say(f"line of turn {turn}", 200)
        return 200

    async def http_calls(self, turn: int) -> int:
        headers = {} if turn % 5 else {"Connection": "close"}
        reply = await self._http.post(self._steady.endpoint("echo"), json={"args": [turn]}, headers=headers)
        expect(reply.json(), turn)
        return 1

    async def clients(self, turn: int) -> int:
        async with kt.AsyncClient() as client:
            steady = await kt.Cls.from_name_async(self._steady.service_name, client=client)
            expect(await steady.echo(turn), turn)
            async with contextlib.aclosing(client.logs(steady.service_name, follow=True, tail=5)) as lines:
                await anext(lines)
        return 1

    async def deploys(self, turn: int) -> int:
        expect(await (await _deploy("changing", 1, turn)).edition(), turn)
        return 1


async def _deploy(name: str, replicas: int, edition: int = 0) -> Any:
    compute = kt.Compute(cpus="10m", replicas=replicas)
    return await kt.cls(Soaked, name=name).to_async(compute, init_args={"edition": edition})


@contextlib.asynccontextmanager
async def running(haste: float) -> AsyncIterator[Load]:
    steady, _ = await _deploy("steady", 2), await _deploy("changing", 1)
    headers = {"X-Aiokt-Token": LocalHome(kt.config.home).owner_token() or ""}
    async with httpx.AsyncClient(headers=headers, trust_env=False) as http, asyncio.TaskGroup() as group:
        load = Load(steady, http)
        tasks = [group.create_task(load.repeat(work, pause / haste)) for work, pause in load.paces.items()]
        yield load
        for task in tasks:
            task.cancel()
