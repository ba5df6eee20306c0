"""Ray's actors and tasks."""

import asyncio
import contextlib
import importlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

os.environ |= {"RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ |= {"RAY_raylet_start_wait_time_s": "120"}  # the default is too short for a busy machine

import ray

from benchmarks.loads import Call
from benchmarks.systems import System


class AsyncEcho:
    async def echo(self, value: object) -> object:
        return value


class SyncEcho:
    def echo(self, value: object) -> object:
        return value

    def sample(self, array: Any, index: int) -> Any:
        return importlib.import_module("bench_target").sample(array, index)

    def edition(self) -> Any:
        return importlib.import_module("bench_target").edition()


class Ray(System):
    version = ray.__version__

    async def start(self) -> None:
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")

    async def stop(self) -> None:
        ray.shutdown()


class Actors(Ray):
    async def start(self) -> None:
        await super().start()
        self._actors: list[Any] = []  # one that is let go of exits

    async def echo(self, function: str) -> Call:
        kind = AsyncEcho if function == "echo_async" else SyncEcho
        actor = ray.remote(num_cpus=0)(kind).remote()
        self._actors.append(actor)
        return actor.echo.remote  # type: ignore[no-any-return]

    async def map(self, echo: Call, items: list[int]) -> Any:
        return await asyncio.to_thread(ray.get, [echo(item) for item in items])

    async def redeploy(self) -> Any:
        """A new actor imports the edit from the disk that it shares with us: Ray ships no files here."""
        actor = ray.remote(num_cpus=0)(SyncEcho).remote()
        return await actor.edition.remote()

    async def ranks(self, count: int) -> Callable[[int], Awaitable[list[int]]]:
        calls = [await self.echo("echo_sync") for _ in range(count)]
        return lambda value: asyncio.gather(*(call(value) for call in calls))

    async def sharing(self) -> Any:
        actors = [ray.remote(num_cpus=0)(SyncEcho).remote() for _ in range(2)]

        @contextlib.asynccontextmanager
        async def share(array: Any, calls: int) -> AsyncIterator[list[float]]:
            ref = ray.put(array)
            yield await asyncio.gather(
                *(actors[index % 2].sample.remote(ref, index) for index in range(calls))
            )

        return share


class Tasks(Actors):
    async def echo(self, function: str) -> Any:
        return ray.remote(self.target.echo_sync).remote  # a task cannot be a coroutine
