"""`spawn_map` on no-op items: its rate beside PgQueuer and DBOS, its cost as it grows, and kills on the way.

python -m benchmarks.durable [--quick] [--state-env FILE] [rate] [growth] [kills]

Without --state-env there is no PostgreSQL, so only the embedded store is measured, and no peer.
"""

import argparse
import asyncio
import functools
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import aiokt as kt
from benchmarks import peers
from benchmarks.loads import expect
from benchmarks.own_gateway import (
    Figures,
    Variables,
    fresh_state,
    gateway_process,
    kill_gateway,
    measured_alone,
    state_in,
)

_REPOSITORY = Path(__file__).parent.parent
_PROCESSES = multiprocessing.get_context("spawn")
_DBOS_SHARE = 100  # it gets one item for every so many, or a run would take many minutes


async def echo(value: int) -> int:
    return value


@functools.cache
def _appending(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND)


async def noted(path: str, number: int) -> int:
    os.write(_appending(path), b"%d\n" % number)
    return number


async def _timed(count: int, _: Variables | None) -> Figures:
    """From before the first input is read until the last result has been."""
    remote = await kt.fn(echo).to_async(kt.Compute())
    await (await remote.spawn_map(range(100))).wait()
    gateway, peak, read = gateway_process(), 0, 0

    async def watch_memory() -> None:
        nonlocal peak
        while True:
            peak = max(peak, gateway.memory_info().rss)
            await asyncio.sleep(0.1)

    watching = asyncio.create_task(watch_memory())
    start, cpu = time.perf_counter(), sum(gateway.cpu_times()[:2])
    async for value in (await remote.spawn_map(range(count))).results():
        expect(value, read)
        read += 1
    taken, cpu = time.perf_counter() - start, sum(gateway.cpu_times()[:2]) - cpu
    watching.cancel()
    expect(read, count)
    return {"us_each": 1e6 * taken / count, "gateway_us_each": 1e6 * cpu / count, "gateway_mb": peak / 1e6}


def _peer_rate(peer: str, count: int, state: Variables) -> float:
    if not peers.python(peer).exists():
        sys.exit(f"{peer} is not installed: run `python -m benchmarks install --peers {peer}`")
    with fresh_state(state) as own:
        arguments = "-m", f"benchmarks.systems.{peer}_queue", own["AIOKT_DATABASE_URL"], str(count)
        return count / float(
            subprocess.check_output([peers.python(peer), *arguments], cwd=_REPOSITORY).split()[-1]
        )


def _rate(count: int, repeats: int, state: Variables | None) -> Figures:
    systems = {"embedded": lambda: 1e6 / measured_alone(_timed, count, None)["us_each"]}
    if state is not None:
        systems["postgres"] = lambda: 1e6 / measured_alone(_timed, count, state)["us_each"]
        systems["pgqueuer"] = lambda: _peer_rate("pgqueuer", count, state)
        systems["dbos"] = lambda: _peer_rate("dbos", count // _DBOS_SHARE, state)
    samples: dict[str, list[float]] = {name: [] for name in systems}
    for repeat in range(repeats):
        names, turn = list(systems), repeat % len(systems)
        for name in names[turn:] + names[:turn]:
            samples[name].append(round(systems[name]()))
    rates = {name: statistics.median(each) for name, each in samples.items()}
    ratios = {
        f"{ours}_to_pgqueuer": rates[ours] / rates["pgqueuer"] for ours in ("embedded", "postgres") if state
    }
    return {"items": count, "items_per_second": rates, **ratios, "samples": samples}


def _growth(count: int, state: Variables | None) -> Figures:
    small, large = measured_alone(_timed, count // 10, state), measured_alone(_timed, count, state)
    return {
        str(count // 10): small,
        str(count): large,
        "ratios": {name: large[name] / small[name] for name in small},
    }


def _drive(path: str, count: int, die_at: int | None) -> None:
    def numbers() -> Iterator[int]:
        for number in range(count):
            if number == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            yield number

    kt.Fn.from_name("noted").spawn_map([path] * count, numbers(), name="killed")


async def _kills(count: int, state: Variables | None) -> Figures:
    """The driver is killed a third and two thirds of the way through sending, and the gateway three times."""
    await kt.fn(noted).to_async(kt.Compute(replicas=2))
    with tempfile.NamedTemporaryFile("r") as record:
        async with kt.AsyncClient() as client:

            async def drive(die_at: int | None) -> None:
                driver = _PROCESSES.Process(target=_drive, args=(record.name, count, die_at))
                driver.start()
                await asyncio.to_thread(driver.join)
                expect(driver.exitcode, 0 if die_at is None else -signal.SIGKILL)

            async def drive_on() -> None:
                await drive(2 * count // 3)
                await drive(None)

            await drive(count // 3)
            batch, driving = await client.batch("killed"), asyncio.create_task(drive_on())
            unfinished, wrong, read = [], 0, 0
            async for value in batch.results(return_exceptions=True):
                wrong += value != read
                if (read := read + 1) % (count // 4) == 0 and read < count:
                    unfinished.append(count - (await batch.progress()).succeeded)
                    await asyncio.to_thread(kill_gateway, state)
            await driving
        runs = Counter(map(int, record))
    return {
        "items": count,
        "unfinished_at_kills": unfinished,
        "lost": wrong + count - min(read, len(runs)),
        "repeated": sum(times > 1 for times in runs.values()),
    }


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="a smoke run, too small to measure")
    parser.add_argument(
        "--state-env", type=Path, help="as for `kt install --state-secret`, but reached from here"
    )
    given = parser.parse_args(arguments)
    state = state_in(given.state_env)
    stores = {"embedded": None} | ({"postgres": state} if state else {})
    count = 40_000 if given.quick else 1_000_000
    rows: dict[str, Callable[[], Figures]] = {
        "rate": lambda: _rate(count // 10, 1 if given.quick else 3, state),
        "growth": lambda: {name: _growth(count, each) for name, each in stores.items()},
        "kills": lambda: {name: measured_alone(_kills, count, each) for name, each in stores.items()},
    }
    if unknown := set(given.rows) - rows.keys():
        parser.error(f"there is no row {min(unknown)!r}; the rows are {', '.join(rows)}")
    faults = 0
    for name in given.rows or rows:
        figures = rows[name]()
        print(json.dumps({"row": name, **figures}), flush=True)
        faults += sum(each["lost"] + each["repeated"] for each in figures.values()) if name == "kills" else 0
    return 1 if faults else 0


if __name__ == "__main__":
    from benchmarks import durable  # so that the targets have a name that workers can import

    sys.exit(durable.main(sys.argv[1:]))
