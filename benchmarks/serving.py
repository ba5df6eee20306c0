"""`python -m benchmarks.serving`: autoscaling through a burst, and balancing around a slow replica."""

import argparse
import asyncio
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import aiokt as kt
from benchmarks.burst_chart import Second, chart

WORK = 0.1  # seconds per call
PHASES = ((4, 0), (10, 20), (15, 200), (14, 20), (17, 0))  # seconds, calls a second


async def work() -> None:
    await asyncio.sleep(WORK)


class Uneven:
    """The first replica to start is ten times slower than the others."""

    def __init__(self, folder: str) -> None:
        try:
            os.mkdir(Path(folder, "slow"))
            self.seconds = 5 * WORK
        except FileExistsError:
            self.seconds = WORK / 2

    async def run(self) -> float:
        await asyncio.sleep(self.seconds)
        return self.seconds


async def burst(client: kt.AsyncClient) -> list[Second]:
    compute = kt.Compute().autoscale(
        max_scale=8, target=4, window="6s", scale_down_delay="3s", scale_to_zero_pod_retention_period="5s"
    )
    remote = await kt.fn(work).to_async(compute)
    async for status in client.watch("work"):
        if not status.replicas:
            break

    async def call(due: float, latencies: list[float]) -> None:
        await asyncio.sleep(due - time.monotonic())
        await remote()
        latencies.append(time.monotonic() - due)

    seconds, start = [], time.monotonic()
    async with asyncio.TaskGroup() as calls:
        for second, rate in enumerate(rate for length, rate in PHASES for _ in range(length)):
            latencies: list[float] = []
            for index in range(rate):
                calls.create_task(call(start + second + index / rate, latencies))
            await asyncio.sleep(start + second + 1 - time.monotonic())
            replicas = (await client.status("work")).replicas
            seconds.append((rate, sum(replica.state == "ready" for replica in replicas), latencies))
    await remote.teardown()
    return [
        Second(rate, ready, 1000 * statistics.median(times) if times else None)
        for rate, ready, times in seconds
    ]


async def share_of_capacity(replicas: int = 4, concurrency: int = 4, seconds: float = 10) -> float:
    """The rate reached by just enough callers to fill every replica, over the replicas' summed rates."""
    with tempfile.TemporaryDirectory() as folder:
        compute = kt.Compute(replicas=replicas).serving(concurrency=concurrency, balance="least_load")
        async with kt.cls(Uneven).ephemeral(compute, init_args={"folder": folder}) as remote:
            capacity = sum(concurrency / each for each in (await remote.run.broadcast()).values())
            done, end = itertools.count(), time.monotonic() + seconds

            async def caller() -> None:
                while await remote.run() and time.monotonic() < end:
                    next(done)

            await asyncio.gather(*(caller() for _ in range(replicas * concurrency)))
    return next(done) / seconds / capacity


async def measure() -> list[Second]:
    async with kt.testing.gateway() as client:
        share = await share_of_capacity()
        print(f"Least load, with one replica ten times slower: {share:.0%} of the summed capacity")
        return await burst(client)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "results" / "burst.svg")
    destination = parser.parse_args().plot
    measured = asyncio.run(measure())
    for second, row in enumerate(measured):
        print(second, *("-" if value is None else round(value) for value in row), sep="\t")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(chart(measured))


if __name__ == "__main__":
    main()
