"""A real model with batches, under arrivals at fixed rates, beside Ray Serve and the model in this process.

It needs examples/web_backend/requirements.txt and `ray[serve]`. Rates are shares of the model's own.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import statistics
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import aiokt as kt
from benchmarks import loads
from benchmarks.batching import sentences
from benchmarks.loads import Call, expect
from examples.web_backend.models import Embedder

_BATCH, _WAIT = 32, 0.005  # as `Embedder.embed` has them
_SHARES = 0.5, 0.9, 1.3


@contextlib.asynccontextmanager
async def _aiokt() -> AsyncIterator[Call]:
    async with kt.testing.gateway():
        yield (await kt.cls(Embedder).to_async(kt.Compute(), stream_logs=False)).embed


@contextlib.asynccontextmanager
async def _ray_serve() -> AsyncIterator[Call]:
    from benchmarks.systems.ray_serve import Serve, serve

    class Batched:
        def __init__(self) -> None:
            self._model = Embedder()

        @serve.batch(max_batch_size=_BATCH, batch_wait_timeout_s=_WAIT)
        async def embed(self, texts: list[str]) -> list[list[float]]:
            return await asyncio.to_thread(self._model._vectors, texts)

    os.environ["OMP_NUM_THREADS"] = str(os.cpu_count())  # or Ray would leave it one
    await (system := Serve(Path.cwd())).start()
    try:
        yield (await system.run(Batched, "model")).embed.remote
    finally:
        await system.stop()


def _own_rate(model: Embedder, texts: list[str]) -> float:
    began = time.perf_counter()
    for start in range(0, len(texts), _BATCH):
        model._vectors(texts[start : start + _BATCH])
    return len(texts) / (time.perf_counter() - began)


async def _measure(system: Callable[[], Any], texts: list[str], rate: float, seconds: float) -> Any:
    async def embed(number: int) -> int:
        expect(len(await call(texts[number % len(texts)])), 384)
        return number

    async with system() as call:
        await loads.closed_loop(embed, _BATCH, loads.lasting(2))
        for share in _SHARES:
            began = time.perf_counter()
            taken = await loads.open_loop(embed, share * rate, seconds)
            cuts = statistics.quantiles(taken, n=100, method="inclusive")
            yield share, (len(taken) / (time.perf_counter() - began) / rate, cuts[49] * 1e3, cuts[98] * 1e3)


async def main(seconds: float, repeats: int) -> None:
    model, texts, runs = Embedder(), sentences(640), collections.defaultdict(list)
    systems = [("aiokt", _aiokt), ("Ray Serve", _ray_serve)]
    _own_rate(model, texts[:_BATCH])
    for _ in range(repeats):
        print(f"In this process: {(rate := _own_rate(model, texts)):.0f} texts a second")
        for label, system in systems:
            async for share, figures in _measure(system, texts, rate, seconds):
                runs[share, label].append(figures)
        systems.reverse()
    print("| Arrivals | System | Answered | p50, ms | p99, ms |\n|--:|---|--:|--:|--:|")
    for (share, label), figures in sorted(runs.items()):
        answered, p50, p99 = map(statistics.median, zip(*figures, strict=True))
        print(f"| {share:.0%} | {label} | {answered:.0%} | {p50:.0f} | {p99:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_serving", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    asyncio.run(main(**vars(parser.parse_args())))
