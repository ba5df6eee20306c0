"""How a gateway's CPU and memory grow with replicas, services and clients, and a client's with timeouts.

Each figure is for one of them, so a cost that is linear stays the same from size to size.
"""

import argparse
import asyncio
import contextlib
import gc
import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import aiokt as kt
from aiokt._client.connection.local import stop_gateway
from aiokt_gateway.__main__ import _allow_many_connections
from benchmarks import loads, project
from benchmarks.loads import expect

Figures = dict[str, float]
_REPOSITORY = Path(__file__).parent.parent
_IDLE, _LOADED = 10.0, 4.0  # seconds
_AT_ONCE = 50  # deploys, or clients that connect


def _echo_later() -> Any:
    return importlib.import_module("bench_target").echo_later


class Gateway:
    """On stand-in pods."""

    def __init__(self) -> None:
        self._socket = str(kt.config.home / "pods.sock")
        self._pods = self._started("stand_in_pods", self._socket)
        self.process = self._started("stand_in_gateway", "--ready-fd=1")

    def _started(self, module: str, argument: str) -> psutil.Popen:
        process = psutil.Popen(
            [sys.executable, "-m", f"benchmarks.{module}", argument],
            env=os.environ | {"STAND_IN_PODS": self._socket},
            cwd=_REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if module == "stand_in_pods" else subprocess.DEVNULL,
        )
        expect(process.stdout.readline(), b"ready\n")
        return process

    def replace(self) -> None:
        self.process.terminate()
        self.process.communicate(timeout=120)
        self.process = self._started("stand_in_gateway", "--ready-fd=1")

    def close(self) -> None:
        stop_gateway(kt.config.home)
        self._pods.communicate(timeout=120)

    def cpu(self) -> float:
        return sum(self.process.cpu_times()[:2])

    async def cpu_for(self, work: Awaitable[object]) -> float:
        before = self.cpu()
        await work
        return self.cpu() - before

    def kib(self) -> float:
        return self.process.memory_info().rss / 1024


@contextlib.asynccontextmanager
async def _gateway() -> AsyncIterator[tuple[Gateway, kt.AsyncClient]]:
    async with kt.testing.gateway() as client:
        gateway = await asyncio.to_thread(Gateway)
        try:
            yield gateway, client
        finally:
            await client.aclose()
            await asyncio.to_thread(gateway.close)


async def _in_waves(works: Iterator[Awaitable[Any]]) -> list[Any]:
    results = []
    while wave := list(itertools.islice(works, _AT_ONCE)):
        results += await asyncio.gather(*wave)
    return results


def _is_settled(status: kt.ServiceStatus, replicas: int) -> bool:
    return status.state == "ready" and len(status.replicas) == replicas


async def _fleet(services: int, replicas: int) -> Figures:
    remotes, pods = [], services * replicas

    async def settled() -> None:
        for name in [remote.service_name for remote in remotes]:
            while not _is_settled(await client.status(name), replicas):  # noqa: ASYNC110  (a watch costs more)
                await asyncio.sleep(0.5)

    async def deploy(edition: int, cpus: int) -> None:
        compute = kt.Compute(cpus=cpus, replicas=replicas, launch_timeout=3600).serving(
            concurrency=1, max_queued=None, drain_timeout=30 + edition
        )
        handles = (kt.fn(_echo_later(), name=f"echo-{number}") for number in range(services))
        remotes[:] = await _in_waves(each.to_async(compute, stream_logs=False) for each in handles)
        await settled()

    async def cost_of_a_call(callers: int, seconds: float) -> float:
        turns, before = itertools.cycle(remotes), gateway.cpu()
        calls = await loads.closed_loop(lambda n: next(turns)(n, seconds), callers, loads.lasting(_LOADED))
        return (gateway.cpu() - before) / calls * 1e6

    async with _gateway() as (gateway, client):
        empty = gateway.kib()
        figures = {"First deploy, ms a pod": await gateway.cpu_for(deploy(0, 1)) / pods * 1e3}
        figures["Memory, KiB a pod"] = (gateway.kib() - empty) / pods
        figures["Idle, µs a second a pod"] = await gateway.cpu_for(asyncio.sleep(_IDLE)) / _IDLE / pods * 1e6
        figures["A call, µs"] = await cost_of_a_call(50, 0)
        # So many calls a second, whatever the size.
        figures["A call when all are full, µs"] = await cost_of_a_call(2 * pods, pods / 4000)
        figures["New code, ms a pod"] = await gateway.cpu_for(deploy(1, 1)) / pods * 1e3
        figures["New pods, ms a pod"] = await gateway.cpu_for(deploy(1, 2)) / pods * 1e3
        await asyncio.to_thread(gateway.replace)
        await settled()
        figures["A new gateway, ms a pod"] = gateway.cpu() / pods * 1e3
    return figures


async def _clients(count: int) -> Figures:
    async def connect() -> kt.AsyncClient:
        client = kt.AsyncClient()
        expect(await (await kt.Fn.from_name_async(remote.service_name, client=client))(1, 0), 1)
        return client

    async def come_and_go() -> None:
        await (await connect()).aclose()

    async with _gateway() as (gateway, _):
        remote = await kt.fn(_echo_later()).to_async(kt.Compute(), stream_logs=False)
        await _in_waves(come_and_go() for _ in range(4 * _AT_ONCE))
        empty, before = gateway.kib(), gateway.cpu()
        await _in_waves(come_and_go() for _ in range(count))
        figures = {"A short visit, ms": (gateway.cpu() - before) / count * 1e3}
        figures["What that leaves, KiB"] = (gateway.kib() - empty) / count
        before = gateway.cpu()
        clients = await _in_waves(connect() for _ in range(count))
        figures["Connecting, ms"] = (gateway.cpu() - before) / count * 1e3
        figures["Memory, KiB a client"] = (gateway.kib() - empty) / count
        figures["Idle, µs a second a client"] = (
            await gateway.cpu_for(asyncio.sleep(_IDLE)) / _IDLE / count * 1e6
        )
        await _in_waves(client.aclose() for client in clients)
    return figures


async def _timeouts(count: int) -> Figures:
    collecting = 0.0

    def time_collector(phase: str, _: object) -> None:
        nonlocal collecting
        collecting += time.process_time() * (-1 if phase == "start" else 1)

    async with kt.testing.gateway():
        hasty = (await kt.fn(_echo_later()).to_async(kt.Compute())).options(timeout=2)
        gc.collect()
        gc.callbacks.append(time_collector)
        before = time.process_time()
        errors = await asyncio.gather(*(hasty(number, 60) for number in range(count)), return_exceptions=True)
        spent = time.process_time() - before
        gc.callbacks.remove(time_collector)
    expect({type(error) for error in errors}, {kt.CallTimeout})
    return {
        "The client's CPU, µs": spent / count * 1e6,
        "Of that, Python's collector": collecting / count * 1e6,
    }


_KINDS: dict[str, tuple[Callable[[int], Awaitable[Figures]], tuple[int, ...]]] = {
    "replicas": (partial(_fleet, 1), (100, 1000)),
    "services": (partial(_fleet, replicas=1), (100, 1000)),
    "clients": (_clients, (1000, 10_000)),
    "timeouts": (_timeouts, (10_000, 50_000, 250_000)),
}


def _print(kind: str, runs: dict[int, Figures]) -> None:
    print(f"\n| | {' | '.join(f'{size:,} {kind}' for size in runs)} |\n|---|{'--:|' * len(runs)}")
    for name in next(iter(runs.values())):
        print(f"| {name} | {' | '.join(f'{run[name]:.3g}' for run in runs.values())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--of", nargs="+", choices=_KINDS, default=list(_KINDS))
    parser.add_argument("--sizes", nargs="+", type=int)
    options = parser.parse_args()
    _allow_many_connections()
    with tempfile.TemporaryDirectory() as scratch:
        project.create(root := Path(scratch, "project"))
        sys.path.append(str(root))
        for kind in options.of:
            measure, sizes = _KINDS[kind]
            _print(kind, {size: asyncio.run(measure(size)) for size in options.sizes or sizes})


if __name__ == "__main__":
    main()
