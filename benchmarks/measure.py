"""How each row is measured on a running system."""

import asyncio
import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from benchmarks import loads, memory, project, wrk
from benchmarks.loads import Call, WrongAnswer, expect, lasting
from benchmarks.rows import Scale
from benchmarks.systems import System

Figures = dict[str, float]  # "value", and perhaps "cpu_us" (per call) and "rss_mb" (after it)
Usage = Callable[..., dict[str, float]]  # of all the system's processes: cpu_seconds, rss_mb, perhaps pss_mb

_WARM_UP = 0.3
_SETTLE = 2.0
_PAUSE = 10.0  # between transfers that are seldom
_WARM_TRANSFERS = 12  # Ray is fast only on pages of its store that it has touched before
_ITEMS = 100  # of a stream


class Bench:
    def __init__(self, system: System, scale: Scale, usage: Usage, began: float) -> None:
        self._system = system
        self._scale = scale
        self._usage = usage
        self._began = began
        self._echoes: dict[str, Call] = {}
        self._peaks: dict[str, float] = {}

    async def measure(self, row: str) -> Figures:
        kind, _, number = row.rpartition("-")
        if kind == "peak":
            return await self._peak(number)
        if not number.isdigit():
            figures: Figures = await getattr(self, f"_{row.replace('-', '_')}")()
            return figures
        if kind == "rate":
            return await self._arrivals(int(number))
        if kind == "streams":
            return await self._streams(int(number))
        if kind == "steady":
            return await self._steady_cost([await self._echo()], int(number))
        if kind in ("services", "spread"):
            echoes = await self._system.services(int(number))
            await asyncio.sleep(_SETTLE)
            return await self._steady_cost(echoes if kind == "spread" else echoes[:1], 1000)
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

    async def _idle_pss(self) -> Figures:
        await self._idle_memory()
        return {"value": self._usage(pss=True)["pss_mb"]}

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

    async def _steady_cost(self, echoes: list[Call], callers: int) -> Figures:
        """Metered only between the last caller's first answer and the first one's leaving."""
        turns, answers, going, under_way = itertools.cycle(echoes), 0, True, asyncio.Event()

        async def caller(echo: Call) -> None:
            nonlocal answers
            while going:
                expect(await echo(7), 7)
                answers += 1
                if answers == 2 * callers:
                    under_way.set()

        async with asyncio.TaskGroup() as tasks:
            for _ in range(callers):
                tasks.create_task(caller(next(turns)))
            await under_way.wait()
            with self._metered() as figures:
                before = answers
                await asyncio.sleep(2 * self._scale.seconds)
                figures["calls"] = answers - before
            going = False
        return {"value": figures["cpu_us"], "rss_mb": figures["rss_mb"]}

    async def _arrivals(self, rate: int) -> Figures:
        echo = await self._echo()
        await loads.closed_loop(echo, 10, lasting(_WARM_UP))
        with self._metered() as figures:
            taken = await loads.open_loop(echo, rate, self._scale.seconds)
            p99 = statistics.quantiles(taken, n=100, method="inclusive")[-1]
            figures.update(value=p99 * 1e3, calls=len(taken))
        return figures

    async def _streams(self, readers: int) -> Figures:
        count = await self._system.counter()

        async def read(turn: int) -> int:
            expect([number async for number in count(_ITEMS)], list(range(_ITEMS)))
            return turn

        await asyncio.gather(*map(read, range(readers // 10)))
        with self._metered() as figures:
            figures["calls"] = _ITEMS * await loads.closed_loop(read, readers, lasting(self._scale.seconds))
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
        return {"value": memory.peak_mb(self._system.daemons()[0])}

    async def _transfers(
        self, meanwhile: Callable[[asyncio.Future[Any]], Awaitable[Any]], pause: float = 0
    ) -> list[float]:
        import numpy

        call = self._system.for_arrays(await self._echo())
        array = numpy.arange(self._scale.array_mb * 1_000_000 // 8, dtype=numpy.float64)
        for _ in range(_WARM_TRANSFERS):
            await call(array)
        taken = []
        for attempt in range(1 if pause else self._scale.tries):
            await asyncio.sleep(pause)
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

    async def _array_seldom(self) -> Figures:
        return {"value": statistics.median(await self._transfers(lambda transfer: transfer, _PAUSE)) * 1e3}

    async def _shared(self) -> Figures:
        """From the array to the last answer. Each try has new contents; the first two only warm up."""
        import numpy

        share, length, taken = await self._system.sharing(), self._scale.shared_mb * 1_000_000 // 8, []
        for attempt in range(self._scale.tries + 2):
            array = numpy.arange(length, dtype=numpy.float64) + attempt / 8
            start = time.perf_counter()
            async with share(array, 30) as answers:
                taken.append(time.perf_counter() - start)
            expect(answers, [float(array[index::1000].sum()) for index in range(30)])
            await asyncio.sleep(_SETTLE)
        return {"value": statistics.median(taken[2:]) * 1e3}

    async def _beside_array(self) -> Figures:
        return {"value": statistics.median(await self._calls_beside_transfers()) * 1e3}

    async def _beside_array_worst(self) -> Figures:
        return {"value": max(await self._calls_beside_transfers()) * 1e3}

    async def _calls_beside_transfers(self) -> list[float]:
        echo, taken = await self._echo(), list[float]()

        async def chatter(transfer: asyncio.Future[Any]) -> None:
            taken.extend(await loads.one_at_a_time(echo, lambda: not transfer.done()))

        await self._transfers(chatter)
        return taken

    async def _peak(self, process: str) -> Figures:
        """One call gives all three figures. The client's includes the argument itself."""
        if not self._peaks:
            import numpy

            total = await self._system.echo("total")
            _, worker = await total(numpy.ones(1))
            pids = {"client": os.getpid(), "worker": worker, "gateway": self._system.daemons()[0]}
            before = {name: memory.reset_peak(pid) for name, pid in pids.items()}
            array = numpy.ones(self._scale.argument_mb * 1_000_000 // 8)
            expect(await total(array), (len(array), worker))
            self._peaks = {name: memory.peak_mb(pid) - before[name] for name, pid in pids.items()}
        return {"value": self._peaks[process]}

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
