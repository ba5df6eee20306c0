"""Dask's distributed scheduler with one worker process, through its async client."""

import importlib
import warnings
from typing import Any

import distributed

from benchmarks.loads import Call
from benchmarks.systems import System


class Dask(System):
    version = distributed.__version__

    async def start(self) -> None:
        warnings.filterwarnings("ignore", "Sending large graph")
        self._client = await distributed.Client(
            asynchronous=True, n_workers=1, host="127.0.0.1", dashboard_address=None, memory_limit=0
        )

    async def stop(self) -> None:
        await self._client.close()

    async def echo(self, function: str) -> Call:
        target = getattr(self.target, function)
        return lambda value: self._client.submit(target, value, pure=False)

    def for_arrays(self, echo: Call) -> Call:
        async def call(array: Any) -> Any:
            scattered = await self._client.scatter(array, direct=True, hash=False)
            return await self._client.gather(echo(scattered), direct=True)

        return call

    async def map(self, echo: Call, items: list[int]) -> Any:
        futures = self._client.map(self.target.echo_async, items, pure=False, batch_size=1000)
        return await self._client.gather(futures)

    async def redeploy(self) -> Any:
        """Dask is told which file changed, and reloads it in the running worker."""
        await self._client.upload_file(str(self.project / "bench_target.py"))
        return await self._client.submit(
            lambda: importlib.import_module("bench_target").edition(), pure=False
        )
