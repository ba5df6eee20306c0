"""aiokt through its public interface, with its defaults: tokens, log streaming and metrics are on."""

import asyncio
import contextlib
import importlib
import importlib.metadata
import math
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiokt as kt
from aiokt._client.connection.local import gateway_status, stop_gateway
from aiokt.wire.host.home import LocalHome
from benchmarks.loads import Call, expect
from benchmarks.systems import Endpoint, System


class Local(System):
    def __init__(self, project: Path) -> None:
        super().__init__(project)
        self.handles: dict[Any, Any] = {}
        del os.environ["PYTHONPATH"]  # only the peers' workers need it

    def compute(self) -> Any:
        return kt.Compute(cpus=1)

    async def deploy(self, function: Any, compute: Any = None, name: str | None = None) -> Any:
        name = f"bench-{name or function.__name__}"
        self.handles[name] = await kt.fn(function, name=name).to_async(compute or self.compute())
        return self.handles[name]

    async def stop(self) -> None:
        await asyncio.to_thread(stop_gateway, kt.config.home)

    @property
    def version(self) -> str:  # type: ignore[override]
        return importlib.metadata.version("aiokt")

    def daemons(self) -> list[int]:
        status = gateway_status(kt.config.home)
        return [status["pid"]] if status else []

    async def echo(self, function: str) -> Any:
        return await self.deploy(getattr(self.target, function))

    async def counter(self) -> Any:
        return await self.echo("count")

    async def services(self, count: int) -> list[Call]:
        names = [f"many-{number}" for number in range(count)]
        for name in names:
            if f"bench-{name}" not in self.handles:
                await self.deploy(self.target.echo_async, name=name)
        return [self.handles[f"bench-{name}"] for name in names]

    async def map(self, echo: Any, items: list[int]) -> Any:
        return await echo.map(items)

    async def redeploy(self) -> Any:
        return await (await self.deploy(self.target.edition))()

    async def ranks(self, count: int) -> Any:
        pods = math.gcd(count, 4)
        compute = self.compute().distribute("spmd", workers=pods, num_proc=count // pods)
        return await self.deploy(self.target.echo_sync, compute, "ranks")

    async def sharing(self) -> Any:
        sample = await self.deploy(self.target.sample, kt.Compute(cpus=1, replicas=2))

        @contextlib.asynccontextmanager
        async def share(array: Any, calls: int) -> AsyncIterator[list[float]]:
            ref = await kt.ref_async(array)
            yield await asyncio.gather(*(sample(ref, index) for index in range(calls)))
            await ref.delete_async()

        return share

    async def endpoint(self) -> Endpoint:
        echo = self.handles.get("bench-echo_async") or await self.echo("echo_async")
        token = LocalHome(kt.config.home).owner_token()
        return Endpoint(echo.endpoint(), {"Authorization": f"Bearer {token}"})


class ReverseProxy(Local):
    async def endpoint(self) -> Endpoint:
        web = await kt.asgi(importlib.import_module("bench_web").app).to_async(self.compute())
        return Endpoint(web.endpoint(), {"X-Aiokt-Token": LocalHome(kt.config.home).owner_token() or ""})


class OverSockets(Local):
    """As between two machines: large values do not go through shared memory."""

    def __init__(self, project: Path) -> None:
        super().__init__(project)
        os.environ["AIOKT_SHARED_MEMORY"] = "0"


class ThroughProxy(Local):
    """On the cluster that the settings name."""

    def compute(self) -> Any:
        return kt.Compute(cpus="10m")

    async def stop(self) -> None:
        await asyncio.gather(*(handle.teardown() for handle in self.handles.values()))

    async def cold_start(self, number: int) -> float:
        start = time.perf_counter()
        echo = await kt.fn(self.target.echo_async, name=f"bench-cold-{number}").to_async(self.compute())
        expect(await echo(number), number)
        taken = time.perf_counter() - start
        await echo.teardown()
        return taken

    def for_arrays(self, echo: Call) -> Call:
        """A stock image has no NumPy, so the array travels as its bytes."""
        import numpy

        async def call(array: Any) -> Any:
            return numpy.frombuffer(await echo(array.tobytes()), array.dtype)

        return call


class FromPod(ThroughProxy):
    async def visit(self, echo: Call, callers: int, seconds: float) -> Any:
        visitor = self.handles.get("bench-visit")
        visitor = visitor or await self.deploy(importlib.import_module("bench_visitor").visit)
        return await visitor(echo, callers, seconds)
