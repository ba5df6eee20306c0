"""Rate limits and priorities on the local backend.

python -m benchmarks.queueing [--quick] [rate] [live]
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import aiokt as kt
from benchmarks.loads import expect

Figures = dict[str, float]
ALLOWED = 100  # requests in any one second
ITEM_SECONDS = 0.1
SLOTS = 2
_SPAWN = multiprocessing.get_context("spawn")


class Api(asyncio.DatagramProtocol):
    """Refuses a request if it has accepted its limit in the second before."""

    def __init__(self) -> None:
        self._accepted: deque[float] = deque(maxlen=ALLOWED)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def datagram_received(self, data: bytes, sender: Any) -> None:
        now = time.monotonic()
        if is_allowed := len(self._accepted) < ALLOWED or self._accepted[0] <= now - 1:
            self._accepted.append(now)
        self._transport.sendto(b"200" if is_allowed else b"429", sender)


def _serve_api(pipe: Connection) -> None:
    async def serve() -> None:
        transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(Api, ("127.0.0.1", 0))
        pipe.send(transport.get_extra_info("sockname")[1])
        await asyncio.Event().wait()

    asyncio.run(serve())


@contextmanager
def _api() -> Iterator[int]:
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=_serve_api, args=(theirs,), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


class ApiUser:
    def __init__(self, port: int) -> None:
        self._port = port
        self._refused = 0

    def fetch(self, number: int) -> int:
        with socket.socket(type=socket.SOCK_DGRAM) as link:
            link.settimeout(30)
            link.sendto(b"GET", ("127.0.0.1", self._port))
            if link.recv(3) == b"429":
                self._refused += 1
                raise kt.Retry(after=0.1)
        return number

    def refused(self) -> int:
        return self._refused


async def nap(seconds: float) -> float:
    """Gives when it started."""
    started = time.time()
    await asyncio.sleep(seconds)
    return started


def _drive(calls: int) -> tuple[float, float]:
    user, start = kt.Cls.from_name("api-user"), time.time()
    expect(list(user.fetch.map(range(calls))), list(range(calls)))
    return start, time.time()


def _rate(calls: int) -> Figures:
    with _api() as port, ProcessPoolExecutor(2, mp_context=_SPAWN) as drivers:
        compute = kt.Compute(replicas=2).serving(rate_limit=f"{ALLOWED}/s")
        user = kt.cls(ApiUser, name="api-user").to(compute, init_args={"port": port})
        starts, ends = zip(*drivers.map(_drive, [calls // 2] * 2), strict=True)
        refused = sum(user.refused.broadcast().values())
    taken, ideal = max(ends) - min(starts), calls / ALLOWED
    is_met = taken <= 1.1 * ideal and refused < 0.01 * calls
    return {
        "seconds": taken,
        "ideal_seconds": ideal,
        "ratio": taken / ideal,
        "refused": refused,
        "met": is_met,
    }


async def _waits(remote: Any, calls: int) -> list[float]:
    """From the sending of each call to its start."""
    pick, waits = random.Random(0), []
    for _ in range(calls):
        await asyncio.sleep(ITEM_SECONDS * pick.uniform(1, 2))
        sent = time.time()
        waits.append(await remote(0) - sent)
    return waits


async def _live(calls: int) -> Figures:
    remote = await kt.fn(nap).to_async(kt.Compute().serving(concurrency=SLOTS))
    await remote(0)
    idle = max(await _waits(remote, calls // 5))
    batch = await remote.options(priority=-1).spawn_map([ITEM_SECONDS] * 10_000)
    waits = await _waits(remote, calls)
    progress = await batch.progress()
    expect(progress.queued > 0 and progress.succeeded > calls, True)
    return {
        "item_ms": 1000 * ITEM_SECONDS,
        "median_wait_ms": 1000 * statistics.median(waits),
        "longest_wait_ms": 1000 * max(waits),
        "longest_wait_with_no_batch_ms": 1000 * idle,
        "met": max(waits) <= ITEM_SECONDS + idle,
    }


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="a smoke run, too small to measure")
    given = parser.parse_args(arguments)
    rows = {
        "rate": lambda: _rate(500 if given.quick else 5000),
        "live": lambda: asyncio.run(_live(10 if given.quick else 100)),
    }
    if unknown := set(given.rows) - rows.keys():
        parser.error(f"there is no row {min(unknown)!r}; the rows are {', '.join(rows)}")
    missed = 0
    for name in given.rows or rows:
        with kt.testing.gateway():
            figures = rows[name]()
        print(json.dumps({"row": name, **figures}), flush=True)
        missed += not figures["met"]
    return 1 if missed else 0


if __name__ == "__main__":
    from benchmarks import queueing  # so that the targets have a name that workers can import

    sys.exit(queueing.main(sys.argv[1:]))
