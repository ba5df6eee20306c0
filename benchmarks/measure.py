"""How each row is measured on a running system."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from benchmarks import loads, project, wrk
from benchmarks.loads import Call, WrongAnswer, expect, lasting
from benchmarks.rows import Scale
from benchmarks.systems import System

Figures = dict[str, float]  # "value", and perhaps "cpu_us" (per call) and "rss_mb" (after it)
Usage = Callable[[], dict[str, float]]  # of all the system's processes: cpu_seconds, rss_mb, gateway_peak_mb

_WARM_UP = 0.3
_SETTLE = 2.0


class Bench:
    def __init__(self, system: System, scale: Scale, usage: Usage, began: float) -> None:
        self._system = system
        self._scale = scale
        self._usage = usage
        self._began = began
        self._echoes: dict[str, Call] = {}

    async def measure(self, row: str) -> Figures:
        kind, _, number = row.rpartition("-")
        if not number.isdigit():
            figures: Figures = await getattr(self, f"_{row.replace('-', '_')}")()
            return figures
        if kind == "rate":
            return await self._arrivals(int(number))
        return await self._in_flight(f"echo_{kind}", int(number))

    async def _echo(self, function: str = "echo_async") -> Call:
        if function not in self._echoes:
            self._echoes[function] = await self._system.echo(function)
            expect(await self._echoes[function](1), 1)
        return self._echoes[function]

    @contextlib.contextmanager
    def _metered(self) -> Iterator[Figures]:
        """Set "calls" inside the block. Unless "value" is set too, it becomes calls a second."""
        figures: Figures = {}
        before, start = self._usage(), time.perf_counter()
        yield figures
        seconds, after, calls = time.perf_counter() - start, self._usage(), figures.pop("calls")
        figures.setdefault("value", calls / seconds)
        if after:
            figures["cpu_us"] = (after["cpu_seconds"] - before["cpu_seconds"]) / calls * 1e6
            figures["rss_mb"] = after["rss_mb"]

    async def _start(self) -> Figures:
        await self._echo()
        return {"value": time.perf_counter() - self._began}

    async def _cold(self) -> Figures:
        taken = []
        for number in range(self._scale.tries):
            await asyncio.sleep(_SETTLE)  # the pod before is still being removed
            taken.append(await self._system.cold_start(number))
        return {"value": statistics.median(taken)}

    async def _idle_memory(self) -> Figures:
        await self._echo()
        await asyncio.sleep(_SETTLE)
        return {"value": self._usage()["rss_mb"]}

    async def _idle_cpu(self) -> Figures:
        await self._idle_memory()
        before, start = self._usage(), time.perf_counter()
        await asyncio.sleep(3 * self._scale.seconds)
        used = self._usage()["cpu_seconds"] - before["cpu_seconds"]
        return {"value": 100 * used / (time.perf_counter() - start)}

    async def _latency(self) -> Figures:
        echo = await self._echo()
        if visit := getattr(self._system, "visit", None):
            return {"value": statistics.median(await visit(echo, 1, self._scale.seconds)) * 1e3}
        return await self._median_call(echo)

    async def _median_call(self, echo: Call) -> Figures:
        await loads.one_at_a_time(echo, lasting(_WARM_UP))
        with self._metered() as figures:
            taken = await loads.one_at_a_time(echo, lasting(self._scale.seconds))
            figures.update(value=statistics.median(taken) * 1e3, calls=len(taken))
        return figures

    async def _in_flight(self, function: str, callers: int) -> Figures:
        echo = await self._echo(function)
        if visit := getattr(self._system, "visit", None):
            return {"value": await visit(echo, callers, self._scale.seconds)}
        await loads.closed_loop(echo, 100, lasting(_WARM_UP))
        with self._metered() as figures:
            figures["calls"] = await loads.closed_loop(echo, callers, lasting(self._scale.seconds))
        return figures

    async def _arrivals(self, rate: int) -> Figures:
        echo = await self._echo()
        await loads.closed_loop(echo, 10, lasting(_WARM_UP))
        with self._metered() as figures:
            taken = await loads.open_loop(echo, rate, self._scale.seconds)
            p99 = statistics.quantiles(taken, n=100, method="inclusive")[-1]
            figures.update(value=p99 * 1e3, calls=len(taken))
        return figures

    async def _map(self) -> Figures:
        echo = await self._echo()
        return await self._all_of(self._scale.map_items, lambda items: self._system.map(echo, items))

    async def _gather(self) -> Figures:
        echo = await self._echo()
        return await self._all_of(self._scale.gathered, lambda items: asyncio.gather(*map(echo, items)))

    async def _all_of(self, count: int, run: Callable[[list[int]], Awaitable[list[Any]]]) -> Figures:
        items = list(range(count))
        with self._metered() as figures:
            expect(await run(items), items)
            figures["calls"] = count
        return figures

    async def _gateway_peak(self) -> Figures:
        return {"value": self._usage()["gateway_peak_mb"]}

    async def _transfers(self, meanwhile: Callable[[asyncio.Future[Any]], Awaitable[Any]]) -> list[float]:
        import numpy

        call = self._system.for_arrays(await self._echo())
        array = numpy.arange(self._scale.array_mb * 1_000_000 // 8, dtype=numpy.float64)
        await call(array)
        taken = []
        for attempt in range(self._scale.tries):
            array[0], start = attempt, time.perf_counter()
            transfer = asyncio.ensure_future(call(array))
            await meanwhile(transfer)
            answer = await transfer
            taken.append(time.perf_counter() - start)
            if not numpy.array_equal(answer, array):
                raise WrongAnswer("the array came back changed")
        return taken

    async def _array(self) -> Figures:
        return {"value": statistics.median(await self._transfers(lambda transfer: transfer)) * 1e3}

    async def _beside_array(self) -> Figures:
        echo, taken = await self._echo(), list[float]()

        async def chatter(transfer: asyncio.Future[Any]) -> None:
            taken.extend(await loads.one_at_a_time(echo, lambda: not transfer.done()))

        await self._transfers(chatter)
        return {"value": statistics.median(taken) * 1e3}

    async def _http(self) -> Figures:
        endpoint = await self._system.endpoint()
        script = self._system.project.with_name("request.lua")
        await asyncio.to_thread(wrk.load, endpoint, _WARM_UP, script)
        with self._metered() as figures:
            calls, seconds = await asyncio.to_thread(wrk.load, endpoint, self._scale.seconds, script)
            if not calls:
                raise TimeoutError("no request was answered")
            figures.update(value=calls / seconds, calls=calls)
        return figures

    async def _redeploy(self) -> Figures:
        project.grow(self._system.project, self._scale.files)
        expect(await self._system.redeploy(), 0)
        taken = []
        for edition in range(1, self._scale.tries + 1):
            await asyncio.sleep(_SETTLE)  # as between a person's edits: both Ray and aiokt ready a worker
            project.edit(self._system.project, edition)
            start = time.perf_counter()
            expect(await self._system.redeploy(), edition)
            taken.append(time.perf_counter() - start)
        return {"value": statistics.median(taken)}

    async def _spmd(self) -> Figures:
        everywhere = await self._system.ranks(self._scale.ranks)

        async def echo(value: int) -> int:
            expect(await everywhere(value), [value] * self._scale.ranks)
            return value

        await echo(0)
        return await self._median_call(echo)
