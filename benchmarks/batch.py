"""Batch work on the local backend: a map's memory, uneven tasks, and jobs through a killed gateway.

python -m benchmarks.batch [--quick] [memory] [uneven] [jobs]
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import aiokt as kt
from aiokt._client.connection.local import gateway_status
from benchmarks.loads import expect

Figures = dict[str, float]
REPLICAS = 8


async def echo(value: int) -> int:
    return value


async def nap(seconds: float) -> float:
    await asyncio.sleep(seconds)
    return seconds


def note(path: str, number: int) -> int:
    with Path(path).open("a") as runs:
        runs.write(f"{number}\n")
    return number


def _gateway() -> psutil.Process:
    status = gateway_status(kt.config.home)
    assert status is not None
    return psutil.Process(status["pid"])


async def _map_memory(items: int) -> Figures:
    remote = await kt.fn(echo).to_async(kt.Compute())
    processes = {"client_mb": psutil.Process(), "gateway_mb": _gateway()}
    peaks, count, start = dict.fromkeys(processes, 0.0), 0, time.perf_counter()
    async for value in remote.map(range(items)):
        expect(value, count)
        count += 1
        if count % 1000 == 0:
            peaks = {name: max(peaks[name], each.memory_info().rss / 1e6) for name, each in processes.items()}
    expect(count, items)
    return {**peaks, "items_per_second": items / (time.perf_counter() - start)}


async def _uneven(tasks: int) -> Figures:
    """The ideal is the total work spread perfectly, or the longest task if that is more."""
    lengths = random.Random(0).choices([0.01, 0.05, 0.5], weights=[70, 25, 5], k=tasks)
    remote = await kt.fn(nap).to_async(kt.Compute(replicas=REPLICAS).serving(concurrency=1))
    expect(len(await remote.broadcast(0)), REPLICAS)
    start = time.perf_counter()
    expect(await remote.map(lengths), lengths)
    taken, ideal = time.perf_counter() - start, max(sum(lengths) / REPLICAS, *lengths)
    return {"seconds": taken, "ideal_seconds": ideal, "ratio": taken / ideal}


async def _jobs(count: int) -> Figures:
    remote = await kt.fn(note).to_async(kt.Compute(replicas=2))
    with tempfile.NamedTemporaryFile("r") as record:
        start = time.perf_counter()

        async def run(number: int) -> int:
            return await (await remote.spawn(record.name, number)).result()

        tasks = [asyncio.create_task(run(number)) for number in range(count)]
        await tasks[count // 2]
        (await asyncio.to_thread(_gateway)).kill()
        outstanding = sum(not task.done() for task in tasks)
        results = await asyncio.gather(*tasks, return_exceptions=True)
        taken, runs = time.perf_counter() - start, Counter(map(int, record.read().split()))
    return {
        "jobs": count,
        "outstanding_at_kill": outstanding,
        "lost": sum(result != number or not runs[number] for number, result in enumerate(results)),
        "repeated": sum(times > 1 for times in runs.values()),
        "jobs_per_second": count / taken,
    }


def _with_gateway(measure: Callable[[int], Coroutine[Any, Any, Figures]], size: int) -> Figures:
    with kt.testing.gateway():
        return asyncio.run(measure(size))


def _alone(measure: Callable[[int], Coroutine[Any, Any, Figures]], size: int) -> Figures:
    """In a fresh client process, with a fresh gateway."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_gateway, measure, size).result()


def _memory(items: int) -> dict[str, Any]:
    small, large = _alone(_map_memory, items // 10), _alone(_map_memory, items)
    ratios = {f"{name}_ratio": large[f"{name}_mb"] / small[f"{name}_mb"] for name in ("client", "gateway")}
    return {str(items // 10): small, str(items): large, **ratios}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="a smoke run, too small to measure")
    given = parser.parse_args(arguments)
    rows: dict[str, Callable[[], dict[str, Any]]] = {
        "memory": lambda: _memory(10_000 if given.quick else 1_000_000),
        "uneven": lambda: _alone(_uneven, 100 if given.quick else 3000),
        "jobs": lambda: _alone(_jobs, 1000 if given.quick else 10_000),
    }
    if unknown := set(given.rows) - rows.keys():
        parser.error(f"there is no row {min(unknown)!r}; the rows are {', '.join(rows)}")
    faults = 0
    for name in given.rows or rows:
        figures = rows[name]()
        print(json.dumps({"row": name, **figures}), flush=True)
        faults += figures.get("lost", 0) + figures.get("repeated", 0)
    return 1 if faults else 0


if __name__ == "__main__":
    from benchmarks import batch  # so that the targets have a name that workers can import

    sys.exit(batch.main(sys.argv[1:]))
