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

WORK = 0.1  # seconds per call
PHASES = ((4, 0), (10, 20), (15, 200), (14, 20), (17, 0))  # seconds, calls a second
PANELS = ("Calls a second", "Ready replicas", "Median latency, ms")


async def work():
    await asyncio.sleep(WORK)


class Uneven:
    """The first replica to start is ten times slower than the others."""

    def __init__(self, folder):
        try:
            os.mkdir(Path(folder, "slow"))
            self.seconds = 5 * WORK
        except FileExistsError:
            self.seconds = WORK / 2

    async def run(self):
        await asyncio.sleep(self.seconds)
        return self.seconds


async def burst(client):
    """For each second: the rate of calls, the ready replicas, and the latency of the calls made in it."""
    compute = kt.Compute().autoscale(
        max_scale=8, target=4, window="6s", scale_down_delay="3s", scale_to_zero_pod_retention_period="5s"
    )
    remote = await kt.fn(work).to_async(compute)
    async for status in client.watch("work"):
        if not status.replicas:
            break

    async def call(due, latencies):
        await asyncio.sleep(due - time.monotonic())
        await remote()
        latencies.append(time.monotonic() - due)

    seconds, start = [], time.monotonic()
    async with asyncio.TaskGroup() as calls:
        for second, rate in enumerate(rate for length, rate in PHASES for _ in range(length)):
            latencies = []
            for index in range(rate):
                calls.create_task(call(start + second + index / rate, latencies))
            await asyncio.sleep(start + second + 1 - time.monotonic())
            replicas = (await client.status("work")).replicas
            seconds.append((rate, sum(replica.state == "ready" for replica in replicas), latencies))
    await remote.teardown()
    return [
        (rate, ready, 1000 * statistics.median(times) if times else None) for rate, ready, times in seconds
    ]


async def share_of_capacity(balance, replicas=4, concurrency=4, seconds=10):
    """The rate reached by just enough callers to fill every replica, over the replicas' summed rates."""
    with tempfile.TemporaryDirectory() as folder:
        compute = kt.Compute(replicas=replicas).serving(concurrency=concurrency, balance=balance)
        async with kt.cls(Uneven).ephemeral(compute, init_args={"folder": folder}) as remote:
            capacity = sum(concurrency / each for each in (await remote.run.broadcast()).values())
            done, end = itertools.count(), time.monotonic() + seconds

            async def caller():
                while await remote.run() and time.monotonic() < end:
                    next(done)

            await asyncio.gather(*(caller() for _ in range(replicas * concurrency)))
    return next(done) / seconds / capacity


def plot(seconds):
    width, height, left = 720, 130, 50
    parts = [f'<rect width="{width}" height="{3 * height + 20}" fill="white"/>']
    for panel, title in enumerate(PANELS):
        values = [second[panel] for second in seconds]
        top, bottom = max(value or 0 for value in values), (panel + 1) * height - 10
        step = (width - left - 15) / len(values)
        path = ""
        for at, (before, value) in enumerate(itertools.pairwise([None, *values])):
            if value is not None:
                move = "M" if before is None else "L"
                path += f"{move}{left + at * step:.1f} {bottom - 90 * value / top:.1f}h{step:.1f}"
        parts += [
            f'<text x="{left}" y="{bottom - 100}" font-weight="bold">{title}</text>',
            f'<text x="{left - 6}" y="{bottom - 86}" text-anchor="end">{top:.0f}</text>',
            f'<text x="{left - 6}" y="{bottom + 4}" text-anchor="end">0</text>',
            f'<path d="M{left} {bottom - 90}V{bottom}H{width - 15}" fill="none" stroke="#bbb"/>',
            f'<path d="{path}" fill="none" stroke="#2563eb" stroke-width="2"/>',
        ]
    parts += [
        f'<text x="{left + at * step:.0f}" y="{3 * height + 8}">{at} s</text>'
        for at in range(0, len(values), 10)
    ]
    size = f'width="{width}" height="{3 * height + 20}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


async def measure():
    async with kt.testing.gateway() as client:
        share = await share_of_capacity("least_load")
        print(f"Least load, with one replica ten times slower: {share:.0%} of the summed capacity")
        return await burst(client)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "results" / "burst.svg")
    destination = parser.parse_args().plot
    measured = asyncio.run(measure())
    for second, row in enumerate(measured):
        print(second, *("-" if value is None else round(value) for value in row), sep="\t")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(plot(measured))
