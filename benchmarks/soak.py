"""Steady mixed load on a local gateway. Exits with 1 unless every process's memory stays flat."""

import argparse
import asyncio
import collections
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from benchmarks import soak_load

_WARM_UP = 0.25  # of the run; the bounded logs and caches fill in it
_SAMPLES = 240
_MIB = 1024**2


class Sample(NamedTuple):
    minute: float
    mib: float
    descriptors: int
    threads: int


# What may be gained after the warm-up. The allocator alone moves RSS by a few MiB.
_ALLOWED = {"mib": 4.0, "descriptors": 4, "threads": 4}


def _processes(home: LocalHome, workers: dict[str, int]) -> Iterator[tuple[str, int]]:
    yield "client", psutil.Process().pid
    yield "gateway", home.gateway().pid
    pods = sorted((record["service"], record["pid"]) for record in home.pod_records().values() if record)
    for number, (service, pid) in enumerate(pods, 1):
        yield f"pod server {number} ({service})", pid
    yield from workers.items()


async def _watch(load: soak_load.Load, minutes: float) -> tuple[dict[str, list[Sample]], float]:
    """Each process's samples, and the cores that they used together."""
    samples, start = collections.defaultdict(list), time.monotonic()
    pids = await asyncio.to_thread(dict, _processes(LocalHome(kt.config.home), await load.workers()))
    processes = {name: psutil.Process(pid) for name, pid in pids.items()}

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:4]) for process in processes.values())

    before = cpu_seconds()
    while (minute := (time.monotonic() - start) / 60) < minutes:
        for name, each in processes.items():
            samples[name].append(
                Sample(minute, each.memory_info().rss / _MIB, each.num_fds(), each.num_threads())
            )
        await asyncio.sleep(minutes * 60 / _SAMPLES)
    return samples, (cpu_seconds() - before) / (minute * 60)


def report(samples: dict[str, list[Sample]]) -> list[str]:
    """Prints the table, and gives what grew."""
    print("| Process | MiB after warm-up | MiB at the end | MiB a minute | Descriptors | Threads |")
    print("|---|--:|--:|--:|--:|--:|")
    grown = []
    for name, series in samples.items():
        warm = series[int(len(series) * _WARM_UP) :]
        # Medians, so that a large value in flight does not count.
        first, last = (
            Sample(*map(statistics.median_low, zip(*part, strict=True)))
            for part in (warm[: len(warm) // 5], warm[-len(warm) // 5 :])
        )
        slope = statistics.linear_regression([s.minute for s in warm], [s.mib for s in warm]).slope
        print(
            f"| {name} | {first.mib:.1f} | {last.mib:.1f} | {slope:+.2f} "
            f"| {first.descriptors} → {last.descriptors} | {first.threads} → {last.threads} |"
        )
        grown += [
            f"{name}: {field} grew by {gain:.1f}"
            for field, allowed in _ALLOWED.items()
            if (gain := getattr(last, field) - getattr(first, field)) > allowed
        ]
    return grown


async def main(minutes: float, haste: float) -> int:
    async with kt.testing.gateway(), soak_load.running(haste) as load:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):  # noqa: ASYNC230
            samples, cores = await _watch(load, minutes)
    grown = report(samples)
    work = ", ".join(f"{count:,} {kind}" for kind, count in load.done.most_common())
    print(f"\n{minutes:g} minutes on {cores:.2f} cores: {work}")
    print("\n".join(grown) or "flat")
    return 1 if grown else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--haste", type=float, default=1, help="divides the pauses between pieces of work")
    sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
