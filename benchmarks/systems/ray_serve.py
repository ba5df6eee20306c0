"""Ray Serve with its throughput optimisations, called through a handle."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"
os.environ["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"] = "0"  # else every redeploy waits 30 s

from benchmarks.systems.ray_core import AsyncEcho, Ray, SyncEcho  # isort: skip

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from benchmarks.loads import Call
from benchmarks.systems import Endpoint, free_port


class WebEcho(AsyncEcho):
    async def __call__(self, request: Request) -> JSONResponse:
        return JSONResponse((await request.json())["args"][0])


class Counter:
    async def count(self, items: int) -> AsyncIterator[int]:
        for number in range(items):
            yield number


class Serve(Ray):
    async def start(self) -> None:
        await super().start()
        await asyncio.to_thread(serve.start, http_options={"host": "127.0.0.1", "port": free_port()})

    async def stop(self) -> None:
        await asyncio.to_thread(serve.shutdown)
        await super().stop()

    async def run(self, kind: type, name: str) -> Any:
        deployment = serve.deployment(
            max_ongoing_requests=10_000,
            ray_actor_options={"num_cpus": 0},
            graceful_shutdown_wait_loop_s=0.01,
            logging_config={"enable_access_log": False},
        )(kind)
        return await asyncio.to_thread(serve.run, deployment.bind(), name=name, route_prefix=f"/{name}")

    async def echo(self, function: str) -> Any:
        handle = await self.run(WebEcho if function == "echo_async" else SyncEcho, function)
        if function == "echo_async":
            self._by_reference = handle.options(method_name="echo", _by_reference=True).remote
        return handle.options(method_name="echo").remote

    async def counter(self) -> Any:
        return (await self.run(Counter, "count")).options(method_name="count", stream=True).remote

    def for_arrays(self, echo: Call) -> Any:
        return self._by_reference  # the optimised path carries at most 4 MB

    async def redeploy(self) -> Any:
        return await (await self.run(SyncEcho, "edition")).edition.remote()

    async def endpoint(self) -> Endpoint:
        if not hasattr(self, "_by_reference"):
            await self.echo("echo_async")
        # An optimised replica listens itself, which is far faster than Serve's proxy.
        controller = serve.context._get_global_client()._controller
        groups = await controller.get_target_groups.remote("echo_async")
        [port] = [target.port for group in groups if group.protocol == "HTTP" for target in group.targets]
        return Endpoint(f"http://127.0.0.1:{port}/echo_async", {})
