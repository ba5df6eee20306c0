"""Keys: a large folder in and out, many small files, and a value that is replaced over and over.

python -m benchmarks.keys [--quick] [--state-env FILE] [--ways WAY,...] [large] [small] [replace]

The ways to the store are `disk` (a client on the gateway's machine), `socket` (any other client) and, with
--state-env, `bucket`.
"""

import argparse
import asyncio
import filecmp
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiokt as kt
from aiokt._client.client import default_client
from aiokt.wire.host.home import LocalHome
from benchmarks.loads import expect
from benchmarks.memory import peak_mb
from benchmarks.own_gateway import Figures, Variables, gateway_process, measured_alone, state_in

MIB = 1 << 20
MEMORY_MIB = 200
AGAIN_SHARE = 0.05
NOISE = 1.25  # between two runs of the same cost


def _fill(root: Path, count: int, size: int) -> None:
    noise = random.Random(count)
    for number in range(count):
        (folder := root / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        with (folder / str(number)).open("wb") as file:
            for offset in range(0, size, MIB):
                file.write(noise.randbytes(min(MIB, size - offset)))
    os.sync()  # or the put would be timed with the writing of its source


def _expect_same(one: Path, other: Path) -> None:
    names = sorted(path.relative_to(one) for path in one.glob("*/*"))
    expect(sorted(path.relative_to(other) for path in other.glob("*/*")), names)
    expect(all(filecmp.cmp(one / name, other / name, shallow=False) for name in names), True)


async def _connect(way: str) -> None:
    await kt.ls_async()
    if way == "socket":
        (await default_client()._session()).caller.same_host = False


async def _timed(name: str, work: Awaitable[None]) -> Figures:
    def cpu() -> float:
        return time.process_time() + float(sum(gateway.cpu_times()[:2]))

    gateway = gateway_process()
    start, used = time.perf_counter(), cpu()
    await work
    return {f"{name}_s": time.perf_counter() - start, f"{name}_cpu_s": cpu() - used}


async def _in_and_out(way: str, size: int, count: int, _: Variables | None) -> Figures:
    await _connect(way)
    with tempfile.TemporaryDirectory() as scratch:
        src, dest = Path(scratch, "src"), Path(scratch, "dest")
        await asyncio.to_thread(_fill, src, count, size)
        await asyncio.sleep(0.1)  # the hash of a file that was written just now is not remembered
        figures = await _timed("put", kt.put_async("folder", src, contents=True))
        figures |= await _timed("again", kt.put_async("folder", src, contents=True))
        figures |= await _timed("get", kt.get_async("folder", dest, contents=True))
        peaks = {"client_mib": os.getpid(), "gateway_mib": gateway_process().pid}
        figures |= {name: peak_mb(pid) * 1e6 / MIB for name, pid in peaks.items()}
        await asyncio.to_thread(_expect_same, src, dest)
    return figures


def _large(way: str, state: Variables | None, *, is_quick: bool) -> Figures:
    figures = measured_alone(partial(_in_and_out, way, (16 if is_quick else 256) * MIB), 16, state)
    share = figures["again_s"] / figures["put_s"]
    is_small = max(figures["client_mib"], figures["gateway_mib"]) < MEMORY_MIB
    return figures | {"again_share": share, "met": is_small and share < AGAIN_SHARE}


def _small(way: str, state: Variables | None, *, is_quick: bool) -> Figures:
    counts = (200, 2000) if is_quick else (10_000, 100_000)
    few, many = runs = [measured_alone(partial(_in_and_out, way, 1000), count, state) for count in counts]
    growth = (many["put_s"] + many["get_s"]) / (few["put_s"] + few["get_s"]) * counts[0] / counts[1]
    return {
        **dict(zip(map(str, counts), runs, strict=True)),
        "cost_each_ratio": growth,
        "met": growth <= NOISE,
    }


async def _replaced(way: str, rounds: int, size: int, _: Variables | None) -> Figures:
    """Every chunk is new each time."""
    import numpy  # which the other rows' memory is not to include

    def on_disk() -> int:
        total = 0
        for path in LocalHome(kt.config.home).data.rglob("sha256/*"):
            try:
                total += path.stat().st_size
            except FileNotFoundError:
                continue
        return total

    await _connect(way)
    policy, dest, peak = numpy.arange(size // 8), numpy.zeros(size // 8, int), 0
    start = time.perf_counter()
    for _round in range(rounds):
        policy += 1
        await kt.put_async("policy", policy)
        await kt.get_async("policy", dest)
        expect(numpy.array_equal(dest, policy), True)
        peak = max(peak, await asyncio.to_thread(on_disk))
    seconds = (time.perf_counter() - start) / rounds
    return {"round_s": seconds, "rounds": rounds, "most_versions_on_disk": peak / size}


def _replace(way: str, state: Variables | None, *, is_quick: bool) -> Figures:
    rounds, size = (3, 16 * MIB) if is_quick else (24, 1024 * MIB)
    figures = measured_alone(partial(_replaced, way, rounds), size, state)
    return figures | {"met": figures["most_versions_on_disk"] <= rounds / 2}


def main(arguments: list[str]) -> int:
    rows: dict[str, Callable[..., Figures]] = {"large": _large, "small": _small, "replace": _replace}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="a smoke run, too small to measure")
    parser.add_argument("--state-env", type=Path, help="names a PostgreSQL server and a bucket")
    parser.add_argument("--ways", help="by default, all")
    given = parser.parse_args(arguments)
    state = state_in(given.state_env)
    ways = {"disk": None, "socket": None} | ({"bucket": state} if state else {})
    chosen = given.ways.split(",") if given.ways else list(ways)
    if unknown := (set(given.rows) - rows.keys()) | (set(chosen) - ways.keys()):
        parser.error(f"{min(unknown)!r} is none of {', '.join([*rows, *ways])}")
    missed = 0
    for name in given.rows or rows:
        for way in chosen:
            if (name, way) != ("replace", "bucket"):  # that row looks at the gateway's disk
                figures = rows[name](way, ways[way], is_quick=given.quick)
                print(json.dumps({"row": name, "way": way, **figures}), flush=True)
                missed += not figures["met"]
    return 1 if missed and not given.quick else 0


if __name__ == "__main__":
    from benchmarks import keys  # so that its functions have a name that another process can import

    sys.exit(keys.main(sys.argv[1:]))
